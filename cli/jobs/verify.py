"""`regrow verify`: compares a job's first steps with and without faults and a resize."""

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

from regrow.cli.jobs import run
from regrow.core.common.errors import BadInput, ServerError
from regrow.core.common.text import printable
from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import fold
from regrow.core.job.state import JobState
from regrow.core.reproducibility import verification
from regrow.core.reproducibility.verification import Sizes, StepRecord, VerifyRun
from regrow.infra.agent.workers.preload import read_traits
from regrow.infra.jobs import drills, resizing, specs, stopping
from regrow.infra.prefect import local_server
from regrow.infra.state import journal
from regrow.infra.state.default_store import with_default_store
from regrow.infra.state.home import JobFolder

_POLL_SECONDS = 0.1
_LINES_SHOWN = 30
_VALUES_SHOWN = 3
_OUTPUT = "output"


class _Unverified(Exception):
    """The two runs cannot be compared. The message says why."""


def verify_job(spec: JobSpec, steps: int) -> int:
    """Run and compare both runs, and return the exit code."""
    if steps < verification.MIN_STEPS:
        raise BadInput(
            f"--steps is {steps}. It must be {verification.MIN_STEPS} or more, so that steps "
            "come before and after each disturbance."
        )
    specs.check_secrets(spec)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the runs are ended and removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        # Such a script is not even started, as it would load and overwrite its own checkpoints.
        script = read_traits(spec)
        if script.is_program:
            raise _Unverified(
                "Its command is no Python script, so Regrow cannot tell what it would overwrite. "
                "Nothing was run. Verify a job whose command is the script that this one starts."
            )
        if not (script.looks_resilient or script.looks_protected):
            raise _Unverified(
                "Regrow cannot see its steps and state, as its script and the modules beside it "
                "have no protected Trainer, regrow.protect or @regrow.resilient. Nothing was run. "
                "Such a job recovers only as well as its own code saves and resumes."
            )
        local_server.require_users_server()
        with tempfile.TemporaryDirectory(prefix="regrow-verify-") as scratch:
            protected = not script.looks_resilient
            first_run = VerifyRun(folder=f"{scratch}/undisturbed", steps=steps, protected=protected)
            return _compare(spec, first_run, f"{scratch}/disturbed")
    except _Unverified as why:
        _say(f"{spec.name} is NOT verified. {why}")
        return 1


def _compare(spec: JobSpec, first_run: VerifyRun, folder: str) -> int:
    sizes, steps, protected = verification.sizes_for(spec), first_run.steps, first_run.protected
    instead = "" if spec.provider.traits.local else f", in place of {spec.provider.kind}"
    nodes = count(sizes.first, "node")
    _say(f"Running {steps} steps undisturbed, with {nodes} on this machine{instead}.")
    expected, state = _run(spec, first_run, sizes, "undisturbed")
    if (steps := max((record.step for record in expected), default=0)) < verification.MIN_STEPS:
        fewest = verification.MIN_STEPS
        raise _Unverified(f"Regrow saw {count(steps, 'step')}, and needs {fewest}.")
    if sizes.resized and (limit := state.elasticity.declared):
        sizes = verification.narrowed(sizes, spec, limit.divides)
        if not sizes.resized:
            _say("No resize is tested, as no smaller size would keep the script's batch.")

    verify_run = first_run.disturbed(folder, steps, resizes=bool(sizes.resized))
    disturbances = f"a lost node before and after the update of step {verify_run.lose_in}"
    if sizes.resized:
        disturbances += (
            f", and a resize to {count(sizes.resized, 'node')} after step {verify_run.resize_after}"
        )
    _say(f"Running {steps} steps again, through {disturbances}.")
    disturbed, state = _run(spec, verify_run, sizes, "disturbed")

    has_config = bool(spec.elastic and spec.elastic.scale_config)
    if found := verification.first_difference(
        expected, disturbed, has_scale_config=has_config, protected=protected
    ):
        more = len(found.values) - _VALUES_SHOWN
        values = found.values[:_VALUES_SHOWN] + [f"and {more} more"] * (more > 0)
        _say(f"The runs DIFFER, first at step {found.step}:", *(f"  {one}" for one in values))
        _say(f"Likely cause: {found.cause}")
        return 1
    made = [record for record in disturbed if not record.restored]
    if not (state.incidents.count and made[-1].resumed):
        raise _Unverified("No step followed the loss of the node.")
    alike = max(record.step for record in made if record.ranks == expected[-1].ranks)
    if sizes.resized and made[-1].ranks == expected[-1].ranks:
        if not (protected and state.elasticity.pinned_size):
            raise _Unverified("No step followed the resize.")
        _say("The resize was undone, as it changed the script's batch. The job keeps its size.")
    tolerance = max(record.tolerance for record in expected + disturbed)
    how = f"within rounding ({tolerance:.1%})" if tolerance else "bit for bit"
    if protected and alike < steps:
        _say(
            f"The runs agree {how} in the {alike} steps before the resize.",
            "The resize kept the model and the optimizer, and the later steps had the same rates.",
        )
    else:
        _say(f"The runs agree {how} in all {steps} steps.")
    return 0


def _run(
    spec: JobSpec, verify_run: VerifyRun, sizes: Sizes, label: str
) -> tuple[list[StepRecord], JobState]:
    run_dir, name = Path(verify_run.folder), f"verify-{uuid.uuid4().hex[:8]}-{label}"
    run_dir.mkdir()
    job = with_default_store(verification.job_for(spec, name, verify_run, sizes))
    folder = JobFolder(name)
    with _started(job, folder, run_dir / _OUTPUT) as controller:
        while controller.is_alive() and not (run_dir / verification.ENDED).exists():
            if (run_dir / verification.UNPROTECTED).exists():
                raise _Unverified(_explain_unprotected(folder))
            _disturb(folder, run_dir, sizes.resized)
            time.sleep(_POLL_SECONDS)
        state = _state_of(folder)
    if not (run_dir / verification.ENDED).exists() and controller.exitcode:
        tail = (run_dir / _OUTPUT).read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
        # The workers' log is gone with the run.
        _say(*(f"  {line}" for line in tail if str(folder.log) not in line))
        if controller.exitcode == run.EXIT_CODES["refused"]:
            raise BadInput(f"The {label} run of {spec.name} was refused, for the reason above.")
        raise _Unverified(f"Its {label} run ended early, for the reason above.")
    records = run_dir / verification.RECORDS
    lines = records.read_bytes().splitlines() if records.exists() else []
    return [StepRecord.model_validate_json(line) for line in lines], state


def _explain_unprotected(folder: JobFolder) -> str:
    events = journal.JournalReader(folder.journal).read()
    notices = "".join(f" {one.reason}." for one in events if isinstance(one, ev.Notice))
    return f"It was stopped before its first update, which no protected loop makes.{notices}"


def _disturb(folder: JobFolder, run_dir: Path, resized: int | None) -> None:
    losses = (verification.FIRST_KILL, verification.SECOND_KILL)
    if due := [
        o for o in losses if (run_dir / o.awaited).exists() and not (run_dir / o.done).exists()
    ]:
        # A job of one node has nowhere else to recover from.
        if (state := _state_of(folder)).progress.checkpoint or state.progress.failed_save:
            (run_dir / due[0].done).touch()
            drills.inject(folder, "kill-node", state.members[0])
    elif resized and (run_dir / verification.AWAITS_RESIZE).exists():
        state = _state_of(folder)
        if not (state.elasticity.requested_size or state.closing):
            resizing.request(folder, resized)


def _state_of(folder: JobFolder) -> JobState:
    return fold(journal.JournalReader(folder.journal).read())


@contextlib.contextmanager
def _started(
    job: JobSpec, folder: JobFolder, output: Path
) -> Iterator[multiprocessing.process.BaseProcess]:
    """Run the job in a child process, since a controller's process exits with its job."""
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
        run.run_job(job, detach=False, resume=False, fresh=False, start_from=None)
    except (BadInput, ServerError) as error:
        run.print_error(f"Error: {error}")
        run.exit_now(run.EXIT_CODES["refused" if isinstance(error, BadInput) else "failed"])


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)
