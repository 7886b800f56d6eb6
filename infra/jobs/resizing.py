"""Asks a running job for another size, from another process."""

import time

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import apply, fold
from regrow.core.job.status import state_of
from regrow.core.recovery import scaling
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder, replace_file

_POLL_SECONDS = 0.02
_TIMEOUT_SECONDS = 10.0


def request(folder: JobFolder, nodes: int) -> str:
    """Ask a job's controller for a number of nodes, and return a sentence on what will happen."""
    name, reader = folder.name, journal.JournalReader(folder.journal)
    running, state = folder.running, fold(reader.read())
    if not running or state.closing:
        now = "stopping" if running and not state.ended else state_of(state, controlled=running)
        raise BadInput(
            f"The job {name} is not running: it is {now}. To resume it at another size, run it "
            "again with --nodes."
        )
    spec = JobSpec.model_validate_json(folder.spec.read_bytes())
    if not spec.elastic:
        raise BadInput(
            f"The job {name} has a fixed size of {count(spec.nodes, 'node')}. Stop it, add "
            "`elastic: {min_nodes: ..., max_nodes: ...}` to its job file, and run it again."
        )
    if nodes not in spec.elastic.allowed:
        raise BadInput(
            f"{nodes} is not a size that the job {name} may have. Its `elastic` section allows "
            f"{spec.elastic.explain_sizes()}."
        )
    if why := scaling.why_unusable(state, spec, nodes):
        raise BadInput(f"{name} cannot go to {count(nodes, 'node')}: {why}.")
    asked = ev.ScaleRequested(nodes=nodes, reason=f"`regrow scale` asks for {count(nodes, 'node')}")
    replace_file(folder.scale_request, asked.model_dump_json())
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not any(isinstance(event, ev.ScaleRequested) for event in reader.read()):
        if not folder.running:
            return f"{name} has ended meanwhile."
        if time.monotonic() > deadline:
            return f"{name} has not read the request yet. It stands until its controller does."
        time.sleep(_POLL_SECONDS)
    state = apply(state, asked)
    size, goal = len(state.members), scaling.target_size(state, spec)
    limit = f" Note that {why}." if (why := scaling.why_no_more(state, spec)) else ""
    if state.waiting:
        return f"{name} aims for {count(goal, 'node')}. It is waiting: {state.waiting}."
    if size in (0, goal):
        return f"{name} {'stays' if size else 'starts'} at {count(goal, 'node')}.{limit}"
    when = "at the end of a step" if goal < size else "once the new nodes are ready"
    return f"{name} goes from {size} to {count(goal, 'node')} {when}.{limit}"
