"""`regrow submit`, `queue`, `claim` and `release`: the commands of a shared cluster's users."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import ValidationError

from regrow.cli.common.terminal_text import format_table
from regrow.core.common.errors import BadInput
from regrow.core.common.text import printable
from regrow.core.common.units import count
from regrow.core.config.spec import check_name
from regrow.core.scheduler.cluster_spec import ClaimSpec
from regrow.core.scheduler.records import ClusterStatus, QueueRow
from regrow.infra.cluster import submissions
from regrow.infra.state.cluster_status import read_cluster_status
from regrow.infra.state.cluster_store import ClusterStore

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 1.0


def submit_job(
    file: Path, overrides: Mapping[str, object], *, resume: bool, fresh: bool, start: str | None
) -> None:
    """Add a job to the queue, and print where it stands."""
    store = ClusterStore()
    cluster = store.require_record().cluster
    spec = submissions.load(file, overrides, cluster)
    if spec.spares:
        _warn(f"spares: {spec.spares} has no effect, as {cluster.name} shares its own among all")
    if names := [name for name in spec.secrets if name not in spec.env_secrets]:
        _warn(f"{', '.join(names)} must be set where `regrow govern` runs")
    submissions.submit(store, spec, resume=resume, fresh=fresh, start_from=start)
    name = spec.name
    row = _await_row(store, lambda status: status.jobs, name, lambda _: True, _ANSWER_SECONDS)
    print(printable(f"{name} is on the queue of {cluster.name}{_describe_state(store, row)}."))
    print(f"Next: regrow queue, regrow status {name}, regrow logs -f {name}")


def _warn(text: str) -> None:
    print(f"Warning: {printable(text)}.", file=sys.stderr)


def _describe_state(store: ClusterStore, row: QueueRow | None) -> str:
    if not store.governed:
        return ", whose governor is not running. It waits for `regrow govern`"
    if row and row.state == "running":
        return f", and has {count(len(row.nodes), 'node')}"
    return f": it {row.reason}" if row and row.reason else ""


def _await_row(
    store: ClusterStore,
    rows: Callable[[ClusterStatus], list[QueueRow]],
    name: str,
    is_ready: Callable[[QueueRow], bool],
    seconds: float,
) -> QueueRow | None:
    deadline = time.monotonic() + seconds
    while True:
        status = store.status.read()
        row = next((row for row in rows(status) if row.name == name), None) if status else None
        if (row and is_ready(row)) or not store.governed or time.monotonic() > deadline:
            return row
        time.sleep(_POLL_SECONDS)


def print_queue(*, as_json: bool) -> None:
    """Print the cluster's teams, jobs and claims."""
    store = ClusterStore()
    status = read_cluster_status(store)
    for problem in [*store.queue.unreadable.values(), *store.claims.unreadable.values()]:
        _warn(problem.rstrip("."))
    if as_json:
        fields = status.model_dump(mode="json", exclude={"format"})
        print(json.dumps({**fields, "governed": store.governed}, indent=2))
        return
    size = f"{count(status.nodes, 'node')} and {count(status.spares, 'spare')}"
    away = "The governor is not running, so this is what it last saw"
    now = f"{status.ready} ready, {status.idle} idle" if store.governed else away
    parts = [f"{status.cluster}: {size}. {now}."]
    teams = [one for one in status.teams if one.team or one.quota or one.used]
    if teams:
        uses = [
            [one.team or "(none)", one.quota, one.used, one.borrowed, one.lent] for one in teams
        ]
        parts.append(format_table(["TEAM", "QUOTA", "USED", "BORROWED", "LENT"], uses))
    if status.jobs:
        header = ["JOB", "TEAM", "PRIORITY", "STATE", "NODES", "LACKS", "WHY"]
        rows = [[j.name, j.team or "", j.priority, j.state, *_node_cells(j)] for j in status.jobs]
        parts.append(format_table(header, rows))
    if status.claims:
        header = ["CLAIM", "TEAM", "NODES", "LACKS", "WHY", "MACHINES"]
        rows = [
            [c.name, c.team or "", *_node_cells(c), ",".join(c.machines)] for c in status.claims
        ]
        parts.append(format_table(header, rows))
    print(
        printable("\n\n".join(parts if status.jobs else [*parts, "No job is queued or running."]))
    )


def _node_cells(row: QueueRow) -> list[object]:
    return [len(row.nodes), row.lacks or "", row.reason or ""]


def claim_nodes(
    name: str, nodes: int, team: str | None, priority: str | None, *, wait: bool
) -> None:
    """Request a claim. Standard output gets only its machines, for a script to read."""
    store = ClusterStore()
    try:
        wanted = ClaimSpec(name=name, nodes=nodes, team=team, priority=priority)
    except ValidationError as error:
        [first, *_] = error.errors()
        rule = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{first['loc'][0]}: {first['input']!r:.80} {rule}.") from None
    submissions.request_claim(store, wanted)

    def is_met(row: QueueRow) -> bool:
        return len(row.nodes) == nodes

    def poll() -> QueueRow | None:
        return _await_row(store, lambda status: status.claims, name, is_met, _ANSWER_SECONDS)

    if not ((row := poll()) and is_met(row) and store.governed):
        print(printable(f"{name} is asked for{_describe_state(store, row)}."), file=sys.stderr)
    while wait and not (row and is_met(row) and store.governed):
        if not store.claims.has(name):
            sys.exit(f"Error: the claim {name} was released meanwhile.")
        time.sleep(_POLL_SECONDS)
        row = poll()
    if row and is_met(row) and store.governed:
        print(printable("\n".join(row.machines)))


def release_claim(name: str) -> None:
    """Remove a claim that `regrow claim` made."""
    store = ClusterStore()
    cluster = store.require_record().cluster
    if any(one.name == name for one in cluster.claims):
        raise BadInput(f"{name} is a claim in the cluster file. Remove it there.")
    if name not in (known := store.claims.all().keys() | store.claims.unreadable.keys()):
        others = f"These are: {', '.join(sorted(known))}." if known else "None is."
        raise BadInput(f"No claim named {name!r:.80} is held. {others}")
    store.claims.remove(check_name(name))
    print(f"{name} is released.")
