"""Makes an interpreter run the job's code as it was when the run began, under its usual paths.

A node also puts this file on its workers' path as `sitecustomize`, for the interpreters that they
start. Those may have no Regrow, so it needs only the standard library.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import linecache
import os
import sys
import types
import zipfile
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

ARCHIVE_VARIABLE = "REGROW_CODE"
WORKDIR_VARIABLE = "REGROW_WORKDIR"
WATCH_VARIABLE = "REGROW_WATCH"  # set for a command that is no Python script
_open = io.open


class Code:
    def __init__(self) -> None:
        self.on_use: Callable[[str, bytes], None] = lambda *_: None
        self.is_rewritten: Callable[[str], bool] = lambda _: False  # by the script itself
        self._names: dict[str, str] = {}
        with contextlib.suppress(KeyError, OSError, zipfile.BadZipFile):
            packed = Path(os.environ[ARCHIVE_VARIABLE]).read_bytes()
            self._archive, root = zipfile.ZipFile(io.BytesIO(packed)), os.environ[WORKDIR_VARIABLE]
            self._names = {str(Path(root, name)): name for name in self._archive.namelist()}
        self._files = {Path(path).name for path in self._names}
        self._folders = {part for path in self._names for part in Path(path).parent.parts}

    def source(self, path: object) -> bytes | None:
        """None for a file that is not the run's."""
        text = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
        if not isinstance(text, str) or text.rpartition("/")[2] not in self._files:
            return None
        full = os.path.abspath(text)  # noqa: PTH100 - it also takes `..` out
        full = full if full in self._names else os.path.realpath(text)
        if full not in self._names or self.is_rewritten(full):
            return None
        content = self._archive.read(self._names[full])
        self.on_use(full, content)
        with contextlib.suppress(SyntaxError, UnicodeError):
            lines = io.StringIO(importlib.util.decode_source(content)).readlines()
            # With no time, tracebacks and `inspect` never look at the disk again.
            for name in (text, str(Path(text).absolute())):
                linecache.cache[name] = (len(content), None, lines, name)
        if b"exec(" in content:
            builtins.open = io.open = self._open
        return content

    def if_changed(self, path: object) -> bytes | None:
        if (content := self.source(path)) is not None:
            with contextlib.suppress(OSError), _open(str(path), "rb") as file:
                return None if file.read() == content else content
        return content

    def install(self) -> None:
        if not self._names:
            return
        get_code, open_code = SourceFileLoader.get_code, io.open_code

        def pinned_code(loader: SourceFileLoader, name: str) -> Any:
            if (content := self.if_changed(loader.path)) is None:
                return get_code(loader, name)  # which has compiled files to go by
            return loader.source_to_code(content, loader.path)

        def pinned_file(path: str) -> Any:
            return (
                open_code(path) if (content := self.source(path)) is None else io.BytesIO(content)
            )

        SourceFileLoader.get_code = pinned_code  # type: ignore[assignment, method-assign]
        io.open_code = pinned_file  # `runpy.run_path`, and so a spawned process, reads through it
        if PathFinder in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None = None,
        target: object = None,
    ) -> ModuleSpec | None:
        """Finds a module that has since been deleted or moved."""
        last = name.rpartition(".")[2]
        if f"{last}.py" not in self._files and last not in self._folders:
            return None
        namespace = []
        for entry in sys.path if path is None else path:
            stem = os.path.abspath(Path(entry, last))  # noqa: PTH100
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if file in self._names and not Path(file).exists():
                    return importlib.util.spec_from_file_location(name, file)
            if (found := PathFinder.find_spec(name, [entry])) and found.loader:
                return None
            if not found and any(one.startswith(f"{stem}/") for one in self._names):
                namespace.append(stem)
        if not namespace:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = namespace
        return spec

    def run_as_main(self, script: str, main: types.ModuleType) -> None:
        path = Path(script).absolute()
        sys.path.insert(0, str(path.resolve().parent))
        main.__file__ = str(path)
        content = self.source(path)
        content = path.read_bytes() if content is None else content
        exec(compile(content, path, "exec", dont_inherit=True), vars(main))

    def _open(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        """For `exec(open("config.py").read())`."""
        if mode not in ("r", "rt", "rb") or (content := self.if_changed(file)) is None:
            return _open(file, mode, *args, **options)
        if mode == "rb":
            return io.BytesIO(content)
        return io.StringIO(importlib.util.decode_source(content))


def start(*, watch: bool) -> Code:
    code = Code()
    code.install()
    if watch:
        with contextlib.suppress(ImportError, KeyError):
            # By name, as the agent and the code that runs in a worker share nothing but `core`.
            module = importlib.import_module("regrow.training.reads")
            reads = module.start(os.environ[WORKDIR_VARIABLE])
            code.on_use, code.is_rewritten = reads.imported, reads.has_written
    return code


def _customize() -> None:
    """Python reads a script by itself, so one that has changed is run through this file."""
    code, here = start(watch=WATCH_VARIABLE in os.environ), Path(__file__).parent
    words = getattr(sys, "orig_argv", None)
    if words and code.if_changed(sys.argv[0]) is not None:
        os.execv(sys.executable, [*words[: -len(sys.argv)], __file__, *sys.argv])
    others = [entry for entry in sys.path if Path(entry) != here]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:  # it is hidden
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _customize()
elif __name__ == "__main__":
    del sys.argv[0]
    _ours, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    Code().run_as_main(sys.argv[0], sys.modules["__main__"])
