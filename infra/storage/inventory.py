"""Lists and verifies a job's checkpoints, while the job may be deleting them."""

from pathlib import Path
from typing import Literal

from regrow.core.checkpoint.integrity import find_damage
from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model
from regrow.infra.storage.checkpoint_store import CheckpointStore, StoredCheckpoint
from regrow.infra.system.atomic import sha256_of

TRIES = 5


class CheckpointStatus(Model):
    """One row of `regrow checkpoints`."""

    step: int
    time: float | None = None
    bytes: int | None = None
    place: str
    state: Literal["whole", "damaged", "unverified"]
    damage: str | None = None


def take_inventory(store: CheckpointStore, *, verify: bool) -> list[CheckpointStatus]:
    """Examines every checkpoint, and lists the oldest first.

    One that is deleted meanwhile is left out, and does not count as damaged.
    """
    for _ in range(TRIES):
        locations, found = store.checkpoints(), []
        for step, location in reversed(
            locations.items()
        ):  # the newest matters most, and lasts longest
            stored = store.open(location)
            listed = _examine(store, step, stored, verify=verify)
            if not (listed.damage and stored.is_gone()):
                found.append(listed)
        if found or not locations:
            return found[::-1]
    raise deleted_too_fast(store)


def deleted_too_fast(store: CheckpointStore) -> BadInput:
    """Returns the error for checkpoints that are deleted before they can be read."""
    return BadInput(
        f"The checkpoints in {store.location} are deleted faster than they can be read. Stop the "
        "job first, or raise its `checkpoints.keep` or `checkpoints.every`."
    )


def _examine(
    store: CheckpointStore, step: int, stored: StoredCheckpoint, *, verify: bool
) -> CheckpointStatus:
    marker, size = None, None
    try:
        with store.explaining_errors():  # a network's timeout is an OSError too, and is no damage
            marker, sizes = stored.marker(), stored.sizes()
            size = sum(sizes.values())
            trusted = {name: marker.sha256.get(name, "") for name in sizes} if marker else {}
            damage = find_damage(marker, stored.digest if verify else trusted.get)
    except OSError as error:
        damage = f"{Path(error.filename or stored.location).name} cannot be read ({error.strerror})"
    return CheckpointStatus(
        step=step,
        time=marker.time if marker else None,
        bytes=size,
        place=stored.location,
        state="damaged" if damage else "whole" if verify else "unverified",
        damage=damage,
    )


def fetch_verified(stored: StoredCheckpoint, folder: Path) -> str | None:
    """Fetches a checkpoint into `folder` and verifies those very files. Returns any damage."""

    def digest_of(name: str) -> str | None:
        stored.fetch(name, folder / name)
        try:
            return sha256_of(folder / name) if (folder / name).is_file() else None
        except FileNotFoundError:
            return None

    folder.mkdir()
    return find_damage(stored.marker(), digest_of)
