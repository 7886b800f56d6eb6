"""The controller's side of a volume that the pods mount, and that it may not see itself."""

import contextlib
import time
from pathlib import Path

from regrow.core import checkpoint as layout
from regrow.core.errors import BadInput
from regrow.core.fields import is_s3
from regrow.core.kubernetes_volumes import output_place
from regrow.core.spec import JobSpec
from regrow.infra.catalog import Contents, FolderCatalog
from regrow.infra.home import JobFolder


class VolumeCatalog(FolderCatalog):
    def read(self) -> Contents:
        """A fence that cannot be read may be of a run whose home is gone. The clock is above it."""
        found = super().read()
        return found._replace(epoch=found.epoch or int(time.time()))

    def prepare(self) -> None:
        """Each pod does, as it starts."""

    def take(self, owner: layout.Owner, epoch: int) -> None:
        """Likewise."""


def unseen_checkpoint(spec: JobSpec, wanted: str) -> str:
    """For `--from`. Rank 0 refuses one that is not there."""
    step = int(wanted) if wanted.isdecimal() else layout.step_of(wanted)
    if step is not None:
        return f"{spec.checkpoints.path}/{layout.folder_name(step)}"
    if not wanted.startswith("/"):
        raise BadInput(
            f"--from {wanted}: give a step number of this job, or a folder's full path in the pods."
        )
    return wanted


def move_output(spec: JobSpec, folder: JobFolder, run_id: str) -> None:
    """To the volume. A link in the job's folder says where, and works if it is mounted here too."""
    if is_s3(spec.checkpoints.path):
        return
    link, folder.output = folder.output, Path(output_place(spec, run_id))
    with contextlib.suppress(OSError):  # a run with another provider has left files there
        if link.is_symlink():
            link.unlink()
        link.symlink_to(folder.output)
