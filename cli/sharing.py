"""The commands of those who share a cluster: submit, queue, claim and release."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import ValidationError

from regrow.cli.lines import table
from regrow.core.errors import BadInput
from regrow.core.sharing.cluster_spec import ClaimSpec
from regrow.core.sharing.records import Picture, Row
from regrow.core.spec import check_name
from regrow.core.text import printable
from regrow.core.units import count
from regrow.infra.sharing import standing, submitting
from regrow.infra.sharing.office import Office

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 1.0


def submit_job(
    file: Path, overrides: Mapping[str, object], *, resume: bool, fresh: bool, start: str | None
) -> None:
    office = Office()
    cluster = office.require_charter().cluster
    spec = submitting.load(file, overrides, cluster)
    if spec.spares:
        _warn(f"spares: {spec.spares} has no effect, as {cluster.name} shares its own among all")
    if names := [name for name in spec.secrets if name not in spec.env_secrets]:
        _warn(f"{', '.join(names)} must be set where `regrow govern` runs")
    submitting.submit(office, spec, resume=resume, fresh=fresh, start_from=start)
    name = spec.name
    row = _await(office, lambda seen: seen.jobs, name, lambda _: True, _ANSWER_SECONDS)
    print(printable(f"{name} is on the queue of {cluster.name}{_standing(office, row)}."))
    print(f"Next: regrow queue, regrow status {name}, regrow logs -f {name}")


def _warn(text: str) -> None:
    print(f"Warning: {printable(text)}.", file=sys.stderr)


def _standing(office: Office, row: Row | None) -> str:
    if not office.governed:
        return ", whose governor is not running. It waits for `regrow govern`"
    if row and row.state == "running":
        return f", and has {count(len(row.nodes), 'node')}"
    return f": it {row.reason}" if row and row.reason else ""


def _await(
    office: Office,
    rows: Callable[[Picture], list[Row]],
    name: str,
    is_ready: Callable[[Row], bool],
    seconds: float,
) -> Row | None:
    deadline = time.monotonic() + seconds
    while True:
        seen = office.picture.read()
        row = next((row for row in rows(seen) if row.name == name), None) if seen else None
        if (row and is_ready(row)) or not office.governed or time.monotonic() > deadline:
            return row
        time.sleep(_POLL_SECONDS)


def print_queue(*, as_json: bool) -> None:
    office = Office()
    seen = standing.picture(office)
    for problem in [*office.queue.unreadable.values(), *office.claims.unreadable.values()]:
        _warn(problem.rstrip("."))
    if as_json:
        fields = seen.model_dump(mode="json", exclude={"format"})
        print(json.dumps({**fields, "governed": office.governed}, indent=2))
        return
    size = f"{count(seen.nodes, 'node')} and {count(seen.spares, 'spare')}"
    away = "The governor is not running, so this is what it last saw"
    now = f"{seen.ready} ready, {seen.idle} idle" if office.governed else away
    parts = [f"{seen.cluster}: {size}. {now}."]
    teams = [one for one in seen.teams if one.team or one.quota or one.used]
    if teams:
        uses = [
            [one.team or "(none)", one.quota, one.used, one.borrowed, one.lent] for one in teams
        ]
        parts.append(table(["TEAM", "QUOTA", "USED", "BORROWED", "LENT"], uses))
    if seen.jobs:
        header = ["JOB", "TEAM", "PRIORITY", "STATE", "NODES", "LACKS", "WHY"]
        rows = [[j.name, j.team or "", j.priority, j.state, *_holding(j)] for j in seen.jobs]
        parts.append(table(header, rows))
    if seen.claims:
        header = ["CLAIM", "TEAM", "NODES", "LACKS", "WHY", "MACHINES"]
        rows = [[c.name, c.team or "", *_holding(c), ",".join(c.machines)] for c in seen.claims]
        parts.append(table(header, rows))
    print(printable("\n\n".join(parts if seen.jobs else [*parts, "No job is queued or running."])))


def _holding(row: Row) -> list[object]:
    return [len(row.nodes), row.lacks or "", row.reason or ""]


def claim_nodes(
    name: str, nodes: int, team: str | None, priority: str | None, *, wait: bool
) -> None:
    """Standard output has the machines alone, for a script to read."""
    office = Office()
    try:
        wanted = ClaimSpec(name=name, nodes=nodes, team=team, priority=priority)
    except ValidationError as error:
        [first, *_] = error.errors()
        rule = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{first['loc'][0]}: {first['input']!r:.80} {rule}.") from None
    submitting.request_claim(office, wanted)

    def is_met(row: Row) -> bool:
        return len(row.nodes) == nodes

    def look() -> Row | None:
        return _await(office, lambda seen: seen.claims, name, is_met, _ANSWER_SECONDS)

    if not ((row := look()) and is_met(row) and office.governed):
        print(printable(f"{name} is asked for{_standing(office, row)}."), file=sys.stderr)
    while wait and not (row and is_met(row) and office.governed):
        if not office.claims.has(name):
            sys.exit(f"Error: the claim {name} was released meanwhile.")
        time.sleep(_POLL_SECONDS)
        row = look()
    if row and is_met(row) and office.governed:
        print(printable("\n".join(row.machines)))


def release_claim(name: str) -> None:
    office = Office()
    cluster = office.require_charter().cluster
    if any(one.name == name for one in cluster.claims):
        raise BadInput(f"{name} is a claim in the cluster file. Remove it there.")
    if name not in (known := office.claims.all().keys() | office.claims.unreadable.keys()):
        others = f"These are: {', '.join(sorted(known))}." if known else "None is."
        raise BadInput(f"No claim named {name!r:.80} is held. {others}")
    office.claims.remove(check_name(name))
    print(f"{name} is released.")
