"""Chooses the job that a launch opens. torchrun keeps no state, so its users never name one."""

import hashlib
import json
from collections.abc import Mapping

from regrow.core.common.errors import BadInput
from regrow.core.config.command import same_command
from regrow.core.config.spec import JobSpec
from regrow.core.job.fold import fold
from regrow.infra.jobs.opening import OpenedJob, open_job
from regrow.infra.state import journal, live_progress
from regrow.infra.state.default_store import with_default_store, without_default_store
from regrow.infra.state.home import JobFolder


def open_launched_job(spec: JobSpec, flags: Mapping[str, str], *, named: bool) -> OpenedJob:
    """Open a launch's job. Other arguments that run at once, as in a sweep, get their own name."""
    digest = hashlib.sha256(json.dumps([spec.workdir, spec.command]).encode()).hexdigest()
    beside = without_default_store(spec).model_copy(
        update={"name": f"{spec.name[:54]}-{digest[:8]}"}
    )
    if named or not JobFolder(beside.name).journal.exists():
        try:
            return _claim(spec, flags)
        except BadInput:
            if named or not _runs_another_command(spec):
                raise
    return _claim(with_default_store(beside), flags)


def _runs_another_command(spec: JobSpec) -> bool:
    folder = JobFolder(spec.name)
    last = fold(journal.JournalReader(folder.journal).read()).started if folder.running else None
    return bool(last and not same_command(last.command, last.workdir, spec.command, spec.workdir))


def _claim(spec: JobSpec, flags: Mapping[str, str]) -> OpenedJob:
    fresh, resume = "fresh" in flags, "resume" in flags
    return open_job(
        spec,
        fresh=fresh,
        resume=resume or not (fresh or _has_state(JobFolder(spec.name))),
        start_from=flags.get("from"),
    )


def _has_state(folder: JobFolder) -> bool:
    """A script that keeps its own checkpoints can change its arguments with no question asked."""
    state = fold(journal.JournalReader(folder.journal).read())
    stepped = not state.progress.own_steps and (
        state.progress.step or live_progress.read(folder).step
    )
    return bool(stepped or state.progress.checkpoint or not state.started)
