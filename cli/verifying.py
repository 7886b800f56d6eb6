"""`regrow verify`: a job's first steps, once calmly and once through a lost node and a resize."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from regrow.cli import running
from regrow.core import verification
from regrow.core.errors import BadInput, ServerError
from regrow.core.fold import fold
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.core.text import printable
from regrow.core.units import count
from regrow.core.verification import Record, Trial
from regrow.infra import drills, journal, prefect_server, resizing, specs, stopping
from regrow.infra.agent.preload import uses_the_api
from regrow.infra.default_store import with_default_store
from regrow.infra.home import JobFolder

_POLL_SECONDS = 0.1
_LINES_SHOWN = 30
_VALUES_SHOWN = 3
_OUTPUT = "output"


class _Unverified(Exception):
    """Says why the two runs cannot be compared."""


def verify_job(spec: JobSpec, steps: int) -> int:
    if steps < verification.FEWEST_STEPS:
        raise BadInput(
            f"--steps is {steps}. It must be {verification.FEWEST_STEPS} or more, so that steps "
            "come before and after each disturbance."
        )
    specs.check_secrets(spec)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the runs are ended and removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        # Such a script is not even started, as it would load and overwrite its own checkpoints.
        if not uses_the_api(spec):
            raise _Unverified(
                "Regrow cannot see its steps and state, as there is no @regrow.resilient function "
                "in its script or in the modules beside it. Nothing was run. Such a job recovers "
                "only as well as its own code saves and resumes."
            )
        prefect_server.require_users_server()
        with tempfile.TemporaryDirectory(prefix="regrow-verify-") as scratch:
            return _compare(spec, steps, Path(scratch))
    except _Unverified as why:
        _say(f"{spec.name} is NOT verified. {why}")
        return 1


def _compare(spec: JobSpec, steps: int, scratch: Path) -> int:
    sizes = verification.sizes_for(spec)
    instead = "" if spec.provider.traits.local else f", in place of {spec.provider.kind}"
    _say(
        f"Running {steps} steps calmly, with {count(sizes.first, 'node')} on this machine{instead}."
    )
    calm, _ = _run(spec, Trial(folder=str(scratch / "calm"), steps=steps), "calm")
    if (steps := max((record.step for record in calm), default=0)) < verification.FEWEST_STEPS:
        fewest = verification.FEWEST_STEPS
        raise _Unverified(f"Regrow saw {count(steps, 'step')} of run.steps, and needs {fewest}.")

    trial = Trial.disturbed(str(scratch / "disturbed"), steps, resizes=bool(sizes.resized))
    upsets = f"a lost node before and after the update of step {trial.lose_in}"
    if sizes.resized:
        upsets += (
            f", and a resize to {count(sizes.resized, 'node')} after step {trial.resize_after}"
        )
    _say(f"Running {steps} steps again, through {upsets}.")
    disturbed, state = _run(spec, trial, "disturbed")

    has_config = bool(spec.elastic and spec.elastic.scale_config)
    if found := verification.first_difference(calm, disturbed, has_scale_config=has_config):
        more = len(found.values) - _VALUES_SHOWN
        values = found.values[:_VALUES_SHOWN] + [f"and {more} more"] * (more > 0)
        _say(f"The runs DIFFER, first at step {found.step}:", *(f"  {one}" for one in values))
        _say(f"Likely cause: {found.cause}")
        return 1
    if not (state.incidents.count and disturbed[-1].resumed):
        raise _Unverified("No step followed the loss of the node.")
    if sizes.resized and disturbed[-1].ranks == calm[-1].ranks:
        raise _Unverified("No step followed the resize.")
    limit = max(record.tolerance for record in calm + disturbed)
    how = f"within rounding ({limit:.1%})" if limit else "bit for bit"
    _say(f"The runs agree {how} in all {steps} steps.")
    return 0


def _run(spec: JobSpec, trial: Trial, label: str) -> tuple[list[Record], JobState]:
    place, name = Path(trial.folder), f"verify-{uuid.uuid4().hex[:8]}-{label}"
    place.mkdir()
    job = with_default_store(verification.job_for(spec, name, trial))
    folder = JobFolder(name)
    with _started(job, folder, place / _OUTPUT) as controller:
        while controller.is_alive() and not (place / verification.ENDED).exists():
            _disturb(folder, place, verification.sizes_for(spec).resized)
            time.sleep(_POLL_SECONDS)
        state = _state_of(folder)
    if not (place / verification.ENDED).exists() and controller.exitcode:
        said = (place / _OUTPUT).read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
        # The workers' log is gone with the run.
        _say(*(f"  {line}" for line in said if str(folder.log) not in line))
        if controller.exitcode == running.EXIT_CODES["refused"]:
            raise BadInput(f"The {label} run of {spec.name} was refused, for the reason above.")
        raise _Unverified(f"Its {label} run ended early, for the reason above.")
    records = place / verification.RECORDS
    lines = records.read_bytes().splitlines() if records.exists() else []
    return [Record.model_validate_json(line) for line in lines], state


def _disturb(folder: JobFolder, place: Path, resized: int | None) -> None:
    losses = (verification.FIRST_LOSS, verification.SECOND_LOSS)
    if due := [o for o in losses if (place / o.awaited).exists() and not (place / o.done).exists()]:
        # A job of one node has nowhere else to recover from.
        if (state := _state_of(folder)).progress.checkpoint or state.progress.failed_save:
            (place / due[0].done).touch()
            drills.inject(folder, "kill-node", state.members[0])
    elif resized and (place / verification.AWAITS_RESIZE).exists():
        state = _state_of(folder)
        if not (state.elasticity.requested_size or state.closing):
            resizing.request(folder, resized)


def _state_of(folder: JobFolder) -> JobState:
    return fold(journal.Reader(folder.journal).read())


@contextlib.contextmanager
def _started(
    job: JobSpec, folder: JobFolder, output: Path
) -> Iterator[multiprocessing.process.BaseProcess]:
    """Each run has a process, as the one that controls a job ends with it."""
    controller = multiprocessing.get_context("fork").Process(target=_control, args=(job, output))
    controller.start()
    try:
        yield controller
    finally:
        while controller.is_alive():  # a job that is only starting would drop the request
            with contextlib.suppress(FileNotFoundError):
                stopping.request_stop(folder, "`regrow verify` has seen enough", force=True)
            controller.join(_POLL_SECONDS)
        if folder.journal.exists():
            stopping.wait_stopped(folder, force=True)
        shutil.rmtree(folder.path, ignore_errors=True)
        folder.lock.unlink(missing_ok=True)


def _control(job: JobSpec, output: Path) -> None:
    with output.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        running.run_job(job, detach=False, resume=False, fresh=False, start_from=None)
    except (BadInput, ServerError) as error:
        running.complain(f"Error: {error}")
        running.leave(running.EXIT_CODES["refused" if isinstance(error, BadInput) else "failed"])


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)
