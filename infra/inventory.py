"""What state a job's checkpoints are in, found out while the job may be deleting them."""

from pathlib import Path
from typing import Literal

from regrow.core.errors import BadInput
from regrow.core.integrity import find_damage
from regrow.core.model import Model
from regrow.infra.atomic import sha256_of
from regrow.infra.catalog import CheckpointStore, StoredCheckpoint

TRIES = 5


class Listed(Model):
    step: int
    time: float | None = None
    bytes: int | None = None
    place: str
    state: Literal["whole", "damaged", "unverified"]
    damage: str | None = None


def take_inventory(source: CheckpointStore, *, verify: bool) -> list[Listed]:
    """The oldest first. One that is deleted meanwhile is left out, and is not damaged."""
    for _ in range(TRIES):
        places, found = source.checkpoints(), []
        for step, place in reversed(places.items()):  # the newest matters most, and lasts longest
            stored = source.open(place)
            listed = _examine(source, step, stored, verify=verify)
            if not (listed.damage and stored.is_gone()):
                found.append(listed)
        if found or not places:
            return found[::-1]
    raise outpaced(source)


def outpaced(source: CheckpointStore) -> BadInput:
    return BadInput(
        f"The checkpoints in {source.location} are deleted faster than they can be read. Stop the "
        "job first, or raise its `checkpoints.keep` or `checkpoints.every`."
    )


def _examine(
    source: CheckpointStore, step: int, stored: StoredCheckpoint, *, verify: bool
) -> Listed:
    marker, size = None, None
    try:
        with source.explaining_errors():  # a network's timeout is an OSError too, and is no damage
            marker, sizes = stored.marker(), stored.sizes()
            size = sum(sizes.values())
            trusted = {name: marker.sha256.get(name, "") for name in sizes} if marker else {}
            damage = find_damage(marker, stored.digest if verify else trusted.get)
    except OSError as error:
        damage = f"{Path(error.filename or stored.location).name} cannot be read ({error.strerror})"
    return Listed(
        step=step,
        time=marker.time if marker else None,
        bytes=size,
        place=stored.location,
        state="damaged" if damage else "whole" if verify else "unverified",
        damage=damage,
    )


def fetch_verified(stored: StoredCheckpoint, folder: Path) -> str | None:
    """Verifies the very files that will be read. Returns what is damaged."""

    def digest_of(name: str) -> str | None:
        stored.fetch(name, folder / name)
        try:
            return sha256_of(folder / name) if (folder / name).is_file() else None
        except FileNotFoundError:
            return None

    folder.mkdir()
    return find_damage(stored.marker(), digest_of)
