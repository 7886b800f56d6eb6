"""Builds the commands that start a node in Slurm, and the names by which it is found again."""

import contextlib
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.config.spec import JobSpec
from regrow.core.providers import slurm
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.providers.slurm.node_config import NodeConfigFile
from regrow.infra.state.home import JobFolder, home

# One task with all that the job has on its machine, whatever the site's defaults are.
_STEP = ("--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered")


def name_of(job: str) -> str:
    """Return the Slurm job name of a job's nodes. It differs between homes."""
    return f"regrow.{job}.{hashlib.sha256(os.fsencode(home())).hexdigest()[:8]}"


def script(words: Sequence[str], log: Path) -> str:
    """Build a batch script that runs a command and appends its output to `log`.

    Slurm would expand a `%` in the log's path, so the shell opens it. Only bash passes on exported
    functions, and `module` is one.
    """
    return f"#!/bin/bash\nexec {shlex.join(words)} >>{shlex.quote(str(log))} 2>&1\n"


def batch_flags(section: SlurmSpec, avoided: Collection[str] = ()) -> list[str]:
    """Build the sbatch flags for one node."""
    # Regrow replaces a node by itself, and a job that Slurm ran again would be an orphan.
    fixed = ["--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL", "--output=/dev/null"]
    excluded = exclusions(section, avoided)
    return [*section.flags, *fixed, *([f"--exclude={excluded}"] if excluded else [])]


def exclusions(section: SlurmSpec, avoided: Collection[str]) -> str:
    """Join the machines that the user excludes with those that the run avoids."""
    return ",".join([*section.excluded, *sorted(avoided)])


class SlurmLauncher:
    """Starts a node's program with sbatch or srun."""

    def __init__(self, spec: JobSpec, folder: JobFolder, client: SlurmClient) -> None:
        self.name = name_of(spec.name)
        self._folder = folder
        self._client = client
        # Slurm stores a job's variables. The agent gets the secrets over its link instead.
        withheld = {*spec.secrets, "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING"}
        self._variables = {k: v for k, v in client.environment.items() if k not in withheld}

    def log_of(self, node: str) -> Path:
        """Return the file that holds the node's output."""
        return self._folder.nodes / f"{node}.log"

    def submit(self, node: str, run: int, flags: Sequence[str]) -> str:
        """Submit the node's job.

        The agent runs in a step, as only steps get preemption warnings.
        """
        labels = [f"--job-name={self.name}", f"--comment={slurm.comment(run, node)}"]
        text = script(["srun", *_STEP, *self._program(node)], self.log_of(node))
        where = f"--chdir={self._folder.nodes}"
        return self._client.submit([*flags, *labels, where], text, self._variables)

    def start_step(
        self, node: str, run: int, job: str, host: str, gres: str | None
    ) -> psutil.Process:
        """Start the node as a step of an allocation, and return its srun.

        A step that names no GRES would inherit `--gpus` or `--gpus-per-task`, which is wrong.
        """
        place = [f"--jobid={job}", f"--nodelist={host}", "--overlap", "--mem=0"]
        place += [f"--gres={gres}"] if gres else []
        label = f"--job-name={self.name}:{slurm.comment(run, node)}"
        self._client.pace()
        with self.log_of(node).open("ab") as log:
            return psutil.Popen(
                ["srun", *_STEP, *place, label, *self._program(node)],
                cwd=self._folder.nodes,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def was_refused(self, node: str) -> bool:
        """Whether the node's srun has exited without getting a step."""
        try:
            lines = self.log_of(node).read_bytes().splitlines()
        except OSError:
            return False
        return bool(lines) and lines[-1].startswith(b"srun: error: Unable to create step")

    def find_step(self, node: str) -> psutil.Process | None:
        """Find the srun that an earlier controller left. Unlike its helper, it leads a session."""
        ending = self._program(node)[1:]
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                words = process.cmdline()
                ours = words[-len(ending) :] == ending and _STEP[-1] in words
                if ours and os.getsid(process.pid) == process.pid:
                    return process
        return None

    def _program(self, node: str) -> list[str]:
        config_file = NodeConfigFile.of(self._folder, node)
        return [
            sys.executable,
            "-P",
            "-m",
            "regrow.infra.providers.slurm.node",
            str(config_file.path),
        ]
