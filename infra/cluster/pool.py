"""The node pool: a controller whose job trains nothing, and only keeps its nodes healthy."""

import contextlib
from pathlib import Path
from typing import BinaryIO

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.health_spec import HealthSpec
from regrow.core.config.spec import JobSpec, RecoverySpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.scheduler.cluster_parsing import NODE_KEYS
from regrow.core.scheduler.records import ClusterRecord
from regrow.infra.cluster import cluster_file
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import takeover
from regrow.infra.jobs.opening import open_job
from regrow.infra.state.cluster_store import ClusterStore, pool_name
from regrow.infra.state.default_store import with_default_store
from regrow.infra.state.home import JobFolder, make_folder, take_lock

# A node that trains is watched by its job, which is quicker and knows whether it makes progress.
_HEARTBEAT_SECONDS = 30.0
# Its jobs are suspended this long before a time limit or a reservation ends, as they would stop.
_SAVE_SECONDS = 600.0
_LOCK_TIMEOUT_SECONDS = 2.0


def open_pool(path: Path, store: ClusterStore) -> tuple[ClusterRecord, Controller, BinaryIO]:
    """Take the governor's lock and open the pool, with any nodes that an earlier governor left."""
    record = ClusterRecord(cluster=cluster_file.load(path), folder=str(path.absolute().parent))
    make_folder(store.lock.parent, "REGROW_HOME")
    if not (lock := take_lock(store.lock, _LOCK_TIMEOUT_SECONDS)):
        raise BadInput(
            "A governor is already running under this home. Stop it first, or give this cluster "
            "another REGROW_HOME."
        )
    with contextlib.ExitStack() as undo:
        undo.enter_context(lock)
        _refuse_other_nodes(store.record.read(), record)
        spec = _spec_of(record)
        opened = open_job(spec, takeover_mode="pool")
        (opened.folder.path / "pool").touch()
        store.record.write(record)
        pool = Controller(opened)
        undo.pop_all()
    return record, pool, lock


def _spec_of(record: ClusterRecord) -> JobSpec:
    cluster = record.cluster
    spec = JobSpec(
        name=pool_name(cluster.name),
        command=["-m", "regrow"],
        workdir=record.folder,
        nodes=cluster.nodes + cluster.spares,
        recovery=RecoverySpec(
            heartbeat_timeout=_HEARTBEAT_SECONDS, stop_timeout=max(cluster.grace, _SAVE_SECONDS)
        ),
        health=HealthSpec(checks=cluster.checks),
        **{key: getattr(cluster, key) for key in NODE_KEYS if key != "checks"},
    )
    return with_default_store(spec)


def _refuse_other_nodes(before: ClusterRecord | None, now: ClusterRecord) -> None:
    if not (before and takeover.has_nodes(JobFolder(pool_name(before.cluster.name)))):
        return
    keys = ("name", *NODE_KEYS)
    if changed := [
        key for key in keys if getattr(before.cluster, key) != getattr(now.cluster, key)
    ]:
        raise BadInput(
            f"{', '.join(changed)}: the nodes of {before.cluster.name} are still running, with "
            "what the cluster file said before. Change it back, or end them with `regrow down`."
        )


def to_retire(state: JobState, size: int, free: list[str]) -> ev.NodeRetired | None:
    """Choose a free node to release: one with a warning, or one beyond the cluster's size."""
    for node in [state.nodes[name] for name in free]:
        if node.warning and node.status == "admitted":
            return ev.NodeRetired(node=node.id, reason=node.warning.reason)
    healthy = [node.id for node in state.nodes_with("admitted") if not node.warning]
    if len(healthy) > size and (spare := [node for node in healthy if node in free]):
        return ev.NodeRetired(node=spare[-1], reason=f"is one too many for {count(size, 'node')}")
    return None
