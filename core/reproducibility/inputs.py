"""The record of the code and data that a run has read, with each file's first checksum."""

from collections.abc import Iterable
from typing import Literal

from regrow.core.common.model import Model
from regrow.core.reproducibility import file_checksums

INPUTS_FORMAT = 1
_MAX_NAMES = 4 * file_checksums.MAX_FILES


class FileUse(Model):
    """A worker's use of one file. `stamp` is the file's checksum."""

    name: str  # relative to the working folder, if it is inside
    how: Literal["imported", "read", "written"]
    stamp: str = ""


class RunInputs(Model):
    """The checksums of a run's code and data files, and which of them vary or have changed."""

    format: int = INPUTS_FORMAT
    began: float = 0.0
    finished: bool = False  # it comes from a finished run, which this one must match
    code: dict[str, str] = {}
    data: dict[str, str] = {}
    varying: list[str] = []  # the job writes them, or its ranks began with different ones
    changed: list[str] = []
    dataset_agreed: bool = False  # by two workers, so it is not random in each

    @property
    def fixed(self) -> dict[str, str]:
        """The checksums of the data files that must not change."""
        return {name: stamp for name, stamp in self.data.items() if name not in self.varying}


def merge(
    known: RunInputs, uses: Iterable[FileUse], *, first_generation: bool, own_disks: bool
) -> RunInputs:
    """Add a node's file uses to the record.

    With `first_generation`, the node is one that the run began with, so its files may differ.
    """
    code, data = {**known.code}, {**known.data}
    varying, changed, agreed = [*known.varying], [*known.changed], known.dataset_agreed
    for name, how, stamp in ((use.name, use.how, use.stamp) for use in uses):
        if how == "imported":
            code.setdefault(name, stamp)
        elif name in varying:
            continue
        elif how == "written":
            varying += [name] if name in data or len(varying) < _MAX_NAMES else []
        elif name not in data:
            data |= (
                {name: stamp} if len(data) < _MAX_NAMES or name == file_checksums.DATASET else {}
            )
        elif data[name] == stamp:
            agreed |= name == file_checksums.DATASET
        elif (
            first_generation
            and not known.finished
            and (own_disks or name == file_checksums.DATASET)
        ):
            varying.append(name)
        elif name not in (*changed, file_checksums.DATASET):
            changed.append(name)
    names = {"code": code, "data": data, "varying": varying, "changed": changed}
    return known.model_copy(update={**names, "dataset_agreed": agreed})
