"""Chooses the job that a launch opens. torchrun keeps no state, so its users never name one."""

import hashlib
import json
from collections.abc import Mapping

from regrow.core.command import same_command
from regrow.core.errors import BadInput
from regrow.core.fold import fold
from regrow.core.spec import JobSpec
from regrow.infra import journal, live
from regrow.infra.claim import Claim, claim
from regrow.infra.default_store import with_default_store, without_default_store
from regrow.infra.home import JobFolder


def claim_launch(spec: JobSpec, flags: Mapping[str, str], *, named: bool) -> Claim:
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
    last = fold(journal.Reader(folder.journal).read()).started if folder.running else None
    return bool(last and not same_command(last.command, last.workdir, spec.command, spec.workdir))


def _claim(spec: JobSpec, flags: Mapping[str, str]) -> Claim:
    fresh, resume = "fresh" in flags, "resume" in flags
    return claim(
        spec,
        fresh=fresh,
        resume=resume or not (fresh or _has_state(JobFolder(spec.name))),
        start_from=flags.get("from"),
    )


def _has_state(folder: JobFolder) -> bool:
    """A script that keeps its own checkpoints can change its arguments with no question asked."""
    state = fold(journal.Reader(folder.journal).read())
    stepped = not state.progress.own_steps and (state.progress.step or live.read(folder).step)
    return bool(stepped or state.progress.checkpoint or not state.started)
