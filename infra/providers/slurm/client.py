"""Runs Slurm's commands.

Every call to slurmctld goes through here, one at a time and rate-limited.
"""

import contextlib
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from regrow.core.common.text import one_line
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.providers.base import ProviderError

COMMANDS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
PACE_SECONDS = 0.1
_CALL_SECONDS = 90.0
_UNAVAILABLE = re.compile(
    r"unable to contact|timed out|zero bytes|standby mode|try again|temporarily|connection re"
    r"|communication|unexpected message|authentication error|rate limit",
    re.IGNORECASE,
)
# scancel signals a step on its machine, so this error is that machine's and not slurmctld's.
_DEAD_MACHINE = re.compile(r"job step id \S+ Communication connection failure")
# These would filter a listing, or make a new job or step take after the one that we run in.
_DROPPED_VARIABLES = re.compile(
    r"(SLURM|SLURMD|SQUEUE|SINFO|SCANCEL|SCONTROL|SRUN)_|SBATCH_(WAIT$|ARRAY)"
)
_KEPT_VARIABLES = re.compile(r"SLURM_(CONF|JWT)")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class SlurmUnavailable(ProviderError):
    """slurmctld did not answer, so the request may or may not have been carried out."""


class SlurmRefused(ProviderError):
    """Slurm has refused the request, or its command cannot be run."""

    pass


class SlurmHost(NamedTuple):
    """One machine, as `sinfo` lists it."""

    state: str
    address: str

    @property
    def failing(self) -> bool:
        return self.state.startswith("fail")

    @property
    def unhealthy(self) -> bool:
        return self.failing or self.state.startswith("down") or self.state.endswith("*")


class JobListing(NamedTuple):
    """The user's jobs by id, from one call of `squeue`."""

    time: float  # monotonic, from before it was asked for
    jobs: dict[str, SlurmJob]


class SlurmClient:
    """Calls Slurm's commands in a clean environment, and caches the last listing of jobs."""

    def __init__(self) -> None:
        self.own_job = os.environ.get("SLURM_JOB_ID")
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if _KEPT_VARIABLES.match(name)
            or not (_DROPPED_VARIABLES.match(name) or (self.own_job and name in _GPU_VARIABLES))
        }
        self.listing = JobListing(-math.inf, {})
        self._failure: tuple[float, ProviderError] | None = None
        self._called = -math.inf
        self._lock = threading.RLock()

    def pace(self) -> None:
        """Wait until the rate limit allows another call."""
        with self._lock:
            time.sleep(max(self._called + PACE_SECONDS - time.monotonic(), 0))
            self._called = time.monotonic()

    def run(self, *words: str, script: str = "", variables: dict[str, str] | None = None) -> str:
        """Run a command with `script` as its input, and return its output."""
        with self._lock:
            self.pace()
            try:
                result = subprocess.run(
                    words,
                    input=os.fsencode(script),
                    capture_output=True,
                    env=variables or {**self.environment, "SLURM_TIME_FORMAT": "%s"},
                    timeout=_CALL_SECONDS,
                    start_new_session=True,  # Ctrl-C is for the controller
                )
            except subprocess.TimeoutExpired:
                raise SlurmUnavailable(f"Slurm is not answering: {words[0]} timed out") from None
            except OSError as error:
                raise SlurmRefused(f"{words[0]} cannot be run: {error.strerror}") from None
        if not result.returncode:
            return os.fsdecode(result.stdout)
        message = one_line((result.stderr or result.stdout).decode(errors="replace"), 400)
        if result.returncode < 0 or _UNAVAILABLE.search(_DEAD_MACHINE.sub("", message)):
            raise SlurmUnavailable(f"Slurm is not answering: {message or f'{words[0]} was killed'}")
        raise SlurmRefused(message or f"{words[0]} exited with code {result.returncode}")

    def jobs(self, max_age: float = 0.0) -> dict[str, SlurmJob]:
        """List all of the user's jobs. Within `max_age`, the last listing or failure is reused."""
        with self._lock:
            now = time.monotonic()
            if self._failure and now < self._failure[0] + max_age:
                raise self._failure[1].with_traceback(None)
            if self._failure or now >= self.listing.time + max_age:
                fields = ",".join(f"{field}:{slurm.SEPARATOR}" for field in slurm.FIELDS)
                try:
                    text = self._squeue("--states=all", f"--Format={fields}")
                except ProviderError as error:
                    self._failure = time.monotonic(), error
                    raise
                self._failure, self.listing = None, JobListing(now, slurm.parse_jobs(text))
            return self.listing.jobs

    def steps(self) -> dict[str, str]:
        """Return the name of each of the user's steps, by id."""
        lines = self._squeue("--steps", "--format=%i %j").splitlines()
        return {line.partition(" ")[0]: line.partition(" ")[2] for line in lines}

    def _squeue(self, *flags: str) -> str:
        return self.run("squeue", "--noheader", "--all", f"--user={os.getuid()}", *flags)

    def hosts(self, *, names: str = "", partitions: str = "") -> dict[str, SlurmHost]:
        """List the machines with these names or in these partitions."""
        flags = [f"--partition={partitions}" if partitions else "--all"]
        flags += [f"--nodes={names}"] if names else []
        text = self.run("sinfo", "--noheader", "--Node", "--format=%N %T %o", *flags)
        rows = [line.split() for line in text.splitlines()]
        return {row[0]: SlurmHost(*row[1:]) for row in rows if len(row) == 3}

    def gres_of(self, job: SlurmJob) -> dict[str, str]:
        """Return the generic resources that the job has on each of its machines."""
        shares = slurm.parse_gres(self.run("scontrol", "--details", "show", "job", job.id))
        return {
            host: gres
            for hosts, gres in shares.items()
            for host in self.run("scontrol", "show", "hostnames", hosts).split()
        }

    def script_of(self, job: SlurmJob) -> str:
        """Return the job's batch script, or an empty string if it cannot be read."""
        with contextlib.suppress(ProviderError):
            if job.batch not in ("", "0"):
                return self.run("scontrol", "write", "batch_script", job.id, "-")
        return ""

    def submit(self, flags: Sequence[str], script: str, variables: dict[str, str]) -> str:
        """Submit a batch script, and return its job's id."""
        reply = self.run("sbatch", "--parsable", *flags, script=script, variables=variables)
        if not (found := re.findall(r"^(\d+)(?:;\S+)?$", reply, re.MULTILINE)):
            raise SlurmUnavailable(f"sbatch gave no job id: {one_line(reply, 200)!r}")
        return str(found[-1])

    def cancel(self, ids: Iterable[str], *flags: str) -> None:
        """Cancel or signal these jobs or steps."""
        if ordered := sorted(ids):
            with contextlib.suppress(SlurmRefused):  # one of them has ended meanwhile
                self.run("scancel", "--quiet", *flags, *ordered)
