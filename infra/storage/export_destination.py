"""Where `regrow export` writes. The files get their names only when all of them are written."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regrow.core.checkpoint import export
from regrow.core.common.errors import BadInput
from regrow.infra.state.home import make_folder
from regrow.infra.system.atomic import fsync


class ExportDestination:
    """The output of an export: one file if its name ends in `.safetensors`, otherwise a folder."""

    def __init__(self, output: str, *, force: bool) -> None:
        if not output or "://" in output:
            raise BadInput(f"-o is {output!r}. It must be a file or folder on this machine.")
        self.path = Path(output)
        self.is_file = output.endswith(export.SUFFIX)
        self._force = force

    def check(self) -> None:
        """Refuses a path of the wrong kind, or one that holds a model that may not be replaced."""
        if self.path.exists() and self.path.is_dir() == self.is_file:
            raise BadInput(
                f"-o {self.path}: that is a {'folder' if self.is_file else 'file'}. A file's name "
                f"must end in {export.SUFFIX}, and a folder's must not. Name another."
            )
        if (earlier := self._earlier()) and not self._force:
            raise BadInput(f"{earlier[0]} exists. Add --force to replace it, or name another -o.")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder on the same filesystem, from which a rename is atomic."""
        near = make_folder(self.path if self.path.is_dir() else self.path.parent, "-o")
        folder = Path(tempfile.mkdtemp(prefix=".partial-export-", dir=near))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path) -> None:
        """Moves the files in `draft` to their final names."""
        files = sorted(draft.iterdir(), key=lambda file: file.name == export.INDEX)
        for file in files:
            # safetensors writes for the owner alone, whatever the umask, and does not sync.
            file.chmod(draft.stat().st_mode & 0o666)
            fsync(file)
        self.check()  # writing takes long enough for something else to have appeared
        if self.is_file:
            files[0].replace(self.path)
        elif not self.path.exists():
            draft.rename(self.path)
        else:
            # The index goes first and comes last, so that no loader mixes two models.
            for earlier in self._earlier():
                earlier.unlink()
            for file in files:
                file.replace(self.path / file.name)

    def _earlier(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path] if os.path.lexists(self.path) else []
        found = [path for path in self.path.iterdir() if export.is_exported(path.name)]
        return sorted(found, key=lambda path: (path.name != export.INDEX, path.name))
