"""The pool: a controller whose job trains nothing, and only keeps its nodes checked."""

import contextlib
from pathlib import Path
from typing import BinaryIO

from regrow.core import events as ev
from regrow.core.errors import BadInput
from regrow.core.health_spec import HealthSpec
from regrow.core.sharing.records import Charter
from regrow.core.spec import JobSpec, RecoverySpec
from regrow.core.state import JobState
from regrow.core.units import count
from regrow.infra import takeover
from regrow.infra.claim import claim
from regrow.infra.controller import Controller
from regrow.infra.default_store import with_default_store
from regrow.infra.home import JobFolder, make_folder, take_lock
from regrow.infra.sharing import cluster_file
from regrow.infra.sharing.office import Office, pool_name

# A node that trains is watched by its job, which is quicker and knows whether it makes progress.
_HEARTBEAT_SECONDS = 30.0
# Its jobs are suspended this long before a time limit or a reservation ends, as they would stop.
_SAVE_SECONDS = 600.0
_LOCK_PATIENCE_SECONDS = 2.0
_ON_THE_NODES = ("provider", "setup", "python", "env", "checks")


def open_pool(path: Path, office: Office) -> tuple[Charter, Controller, BinaryIO]:
    """Takes over the nodes that an earlier governor has left, if there are any."""
    charter = Charter(cluster=cluster_file.load(path), folder=str(path.absolute().parent))
    make_folder(office.lock.parent, "REGROW_HOME")
    if not (lock := take_lock(office.lock, _LOCK_PATIENCE_SECONDS)):
        raise BadInput(
            "A governor is already running under this home. Stop it first, or give this cluster "
            "another REGROW_HOME."
        )
    with contextlib.ExitStack() as undo:
        undo.enter_context(lock)
        _refuse_other_nodes(office.charter.read(), charter)
        spec = _spec_of(charter)
        claimed = claim(spec, succession="pool")
        (claimed.folder.path / "pool").touch()
        office.charter.write(charter)
        pool = Controller(claimed)
        undo.pop_all()
    return charter, pool, lock


def _spec_of(charter: Charter) -> JobSpec:
    cluster = charter.cluster
    spec = JobSpec(
        name=pool_name(cluster.name),
        command=["-m", "regrow"],
        workdir=charter.folder,
        nodes=cluster.nodes + cluster.spares,
        recovery=RecoverySpec(
            heartbeat_timeout=_HEARTBEAT_SECONDS, stop_timeout=max(cluster.grace, _SAVE_SECONDS)
        ),
        health=HealthSpec(checks=cluster.checks),
        **{key: getattr(cluster, key) for key in _ON_THE_NODES if key != "checks"},
    )
    return with_default_store(spec)


def _refuse_other_nodes(before: Charter | None, now: Charter) -> None:
    if not (before and takeover.has_nodes(JobFolder(pool_name(before.cluster.name)))):
        return
    keys = ("name", *_ON_THE_NODES)
    if changed := [
        key for key in keys if getattr(before.cluster, key) != getattr(now.cluster, key)
    ]:
        raise BadInput(
            f"{', '.join(changed)}: the nodes of {before.cluster.name} are still running, with "
            "what the cluster file said before. Change it back, or end them with `regrow down`."
        )


def to_retire(state: JobState, size: int, free: list[str]) -> ev.NodeRetired | None:
    """A node that nobody uses goes if it has been warned of, or if the cluster has shrunk."""
    for node in [state.nodes[name] for name in free]:
        if node.warning and node.status == "admitted":
            return ev.NodeRetired(node=node.id, reason=node.warning.reason)
    sound = [node.id for node in state.having("admitted") if not node.warning]
    if len(sound) > size and (spare := [node for node in sound if node in free]):
        return ev.NodeRetired(node=spare[-1], reason=f"is one too many for {count(size, 'node')}")
    return None
