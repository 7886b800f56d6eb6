"""Whether the live nodes of a controller that has gone can be taken over.

Its agents trust only its certificate, and go on dialling its address. So both are kept, with the
token, in its *post*: a file that only the owner can read.
"""

import hashlib
import socket
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ValidationError

from regrow.core.errors import BadInput
from regrow.core.model import read_versioned
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.infra.home import JobFolder, sent_jobs
from regrow.infra.identity import Post, own_release
from regrow.infra.providers import lookup

# same job: somebody runs it again. If it was stopping, or is now another job, it starts anew.
# restart: nobody has asked, so the run goes on as it was, also to finish a stop.
# pool: a shared cluster's, at its new size.
Succession = Literal["same job", "restart", "pool"]


def digest(spec: JobSpec) -> str:
    """Each copy of a job that is sent has its files in another folder."""
    text = spec.model_dump_json()
    if Path(spec.workdir).is_relative_to(sent_jobs()):
        text = text.replace(Path(spec.workdir).relative_to(sent_jobs()).parts[0], "")
    return hashlib.sha256(text.encode()).hexdigest()


def has_nodes(folder: JobFolder) -> bool:
    return folder.post.exists() and lookup.has_nodes(folder)


def legacy(
    folder: JobFolder, state: JobState, asked: JobSpec, succession: Succession
) -> tuple[JobSpec, Post] | None:
    """The job as its nodes know it, and the post. None if a new run must start."""
    found = _legacy(folder, state, asked, succession)
    launched = asked.provider.traits.started_by_user
    if launched and succession == "restart" and not found:  # nobody has asked for a new run
        raise BadInput(f"The job {folder.name} has no run to take over.")
    # Launched nodes follow only one of their own launchers, which can lead no other nodes.
    if found and (launched or found[0].provider.traits.started_by_user):
        ours = succession == "restart" and found[0].provider.kind == asked.provider.kind
        return found if ours else None
    return found


def _legacy(
    folder: JobFolder, state: JobState, asked: JobSpec, succession: Succession
) -> tuple[JobSpec, Post] | None:
    if not has_nodes(folder) or state.ended or (state.closing and succession != "restart"):
        return None
    try:
        post = read_versioned(Post, folder.post.read_bytes(), str(folder.post), "post")
        spec = JobSpec.model_validate_json(folder.spec.read_bytes())
    except (OSError, ValidationError):
        return None
    if (post.epoch, post.release) != (state.epoch, own_release()):
        return None
    if succession == "same job" and post.asked != digest(asked):
        return None
    if succession == "pool":
        spec = spec.model_copy(update={"nodes": asked.nodes})
    if not spec.remote or _is_free(post.url):
        return spec, post
    if not spec.provider.traits.shares_home:
        return None
    here = lookup.checked(lookup.completed(asked)).remote
    assert here
    moved = spec.remote.model_copy(update={"controller_host": here.controller_host})
    return spec.model_copy(update={"provider": moved}), post


def _is_free(url: str) -> bool:
    where = urlsplit(url)
    try:
        socket.create_server((where.hostname, where.port)).close()
    except OSError:
        return False
    return True
