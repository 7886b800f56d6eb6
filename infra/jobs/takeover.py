"""Decides whether a new controller can take over the live nodes of one that has died.

The agents trust only the old controller's certificate, and keep connecting to its address. So both
are kept, with the token, in the leader record: a file that only its owner can read.
"""

import hashlib
import socket
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ValidationError

from regrow.core.common.errors import BadInput
from regrow.core.common.model import read_versioned
from regrow.core.config.spec import JobSpec
from regrow.core.job.state import JobState
from regrow.infra.providers import lookup
from regrow.infra.state.home import JobFolder, sent_jobs_folder
from regrow.infra.state.identity import LeaderRecord, own_release

TakeoverMode = Literal["same job", "restart", "pool"]
"""Why a job is being opened, which decides whether live nodes are taken over.

- same job: somebody runs it again. If it was stopping, or its spec has changed, a new run starts.
- restart: an automatic restart, so the run goes on as it was, if only to finish a stop.
- pool: a shared cluster's nodes, which are taken over at the cluster's new size.
"""


def digest(spec: JobSpec) -> str:
    """Return a checksum of a spec.

    It leaves out the folder of a sent job, which differs each time.
    """
    text = spec.model_dump_json()
    if Path(spec.workdir).is_relative_to(sent_jobs_folder()):
        text = text.replace(Path(spec.workdir).relative_to(sent_jobs_folder()).parts[0], "")
    return hashlib.sha256(text.encode()).hexdigest()


def has_nodes(folder: JobFolder) -> bool:
    """Return whether a job may still have nodes from a controller that has died."""
    return folder.leader_record.exists() and lookup.has_nodes(folder)


def adoptable_run(
    folder: JobFolder, state: JobState, asked: JobSpec, takeover_mode: TakeoverMode
) -> tuple[JobSpec, LeaderRecord] | None:
    """Return the live nodes' spec and leader record, or None if a new run must start."""
    found = _adoptable_run(folder, state, asked, takeover_mode)
    launched = asked.provider.traits.started_by_user
    if launched and takeover_mode == "restart" and not found:  # nobody has asked for a new run
        raise BadInput(f"The job {folder.name} has no run to take over.")
    # Nodes from `regrow launch` accept only one of their launchers, which controls no other nodes.
    if found and (launched or found[0].provider.traits.started_by_user):
        ours = takeover_mode == "restart" and found[0].provider.kind == asked.provider.kind
        return found if ours else None
    return found


def _adoptable_run(
    folder: JobFolder, state: JobState, asked: JobSpec, takeover_mode: TakeoverMode
) -> tuple[JobSpec, LeaderRecord] | None:
    if not has_nodes(folder) or state.ended or (state.closing and takeover_mode != "restart"):
        return None
    try:
        leader = read_versioned(
            LeaderRecord,
            folder.leader_record.read_bytes(),
            str(folder.leader_record),
            "leader record",
        )
        spec = JobSpec.model_validate_json(folder.spec.read_bytes())
    except (OSError, ValidationError):
        return None
    if (leader.epoch, leader.release) != (state.run_epoch, own_release()):
        return None
    if takeover_mode == "same job" and leader.asked != digest(asked):
        return None
    if takeover_mode == "pool":
        spec = spec.model_copy(update={"nodes": asked.nodes})
    if not spec.remote or _is_free(leader.url):
        return spec, leader
    if not spec.provider.traits.shares_home:
        return None
    here = lookup.preflight(lookup.with_defaults(asked)).remote
    assert here
    moved = spec.remote.model_copy(update={"controller_host": here.controller_host})
    return spec.model_copy(update={"provider": moved}), leader


def _is_free(url: str) -> bool:
    where = urlsplit(url)
    try:
        socket.create_server((where.hostname, where.port)).close()
    except OSError:
        return False
    return True
