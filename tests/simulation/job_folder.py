"""The job's folder, in memory. It is all that one controller leaves to the next."""

import io
from types import SimpleNamespace

from regrow.infra.state import journal


class File:
    def __init__(self):
        self.content, self._other = None, None

    def exists(self):
        return self.content is not None

    def read_bytes(self):
        if self.content is None:
            raise FileNotFoundError
        return self.content

    def write_text(self, text):
        self.content = text.encode()

    def open(self, *_, **__):
        return io.BytesIO(self.content or b"")

    def with_suffix(self, _):
        self._other = self._other or File()
        return self._other

    def replace(self, target):
        target.content, self.content = self.read_bytes(), None
        return target

    def unlink(self, **_):
        self.content = None

    def __str__(self):
        return "a file"


class Folder(SimpleNamespace):
    def __getattr__(self, name):
        setattr(self, name, file := File())
        return file


class Journal:
    """In place of `JournalWriter`. The newest one has fenced the others."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        self._file = process.world.folder.journal
        reader = journal.JournalReader(self._file)
        self.earlier = list(reader.read())
        self._file.content = (self._file.content or b"")[: reader.offset]
        self._world.folder.writer = self
        self.refused = None

    @property
    def superseded(self):
        return self._world.folder.writer is not self

    def append(self, event):
        line = event.model_dump_json().encode() + b"\n"
        self._process.fault_point("before a record", lambda: self._tear(line))
        if self.superseded:
            self.refused = event
            return
        self._file.content += line
        self._world.note(event)
        self._process.fault_point("after a record")

    def _tear(self, line):
        if not self.superseded and self._world.random.random() < 0.5:
            self._file.content += line[: self._world.random.randrange(1, len(line))]
            self._world.fired["torn line"] += 1

    def sync(self):
        pass

    close = sync
