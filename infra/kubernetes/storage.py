"""The controller's side of a volume that the pods mount, and that it may not see itself."""

import time

from regrow.core import checkpoint as layout
from regrow.infra.catalog import Contents, FolderCatalog


class VolumeCatalog(FolderCatalog):
    def read(self) -> Contents:
        """A fence that cannot be read may be of a run whose home is gone. The clock is above it."""
        found = super().read()
        return found._replace(epoch=found.epoch or int(time.time()))

    def prepare(self) -> None:
        """Each pod does, as it starts."""

    def take(self, owner: layout.Owner, epoch: int) -> None:
        """Likewise."""
