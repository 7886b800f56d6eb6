"""Pins a job's code: runs it as it was when the run began, but under its usual paths.

A node also puts this file on its workers' path as `sitecustomize`, for the interpreters that they
start. Those may have no Regrow, so it needs only the standard library.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import io
import json
import linecache
import os
import sys
import time
import types
import zipfile
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.training.util.input_tracker import InputTracker

ARCHIVE_VARIABLE = "REGROW_CODE"
WORKDIR_VARIABLE = "REGROW_WORKDIR"
WATCH_VARIABLE = "REGROW_WATCH"  # set for a command that is no Python script
RUN_VARIABLE = "REGROW_RUN"
# Which process is to patch the training frameworks: ANY_PROCESS, a pid, or none if it is empty.
FRAMEWORKS_VARIABLE = "REGROW_FRAMEWORKS"
ANY_PROCESS = "any"
_MARKER_SECONDS = 90 * 86400  # another run may still need its own
_SOURCES = (".py", ".sh")  # any other file of the archive holds settings
_OWN_READ = os.O_NOCTTY  # it does nothing to a file, and tells our reads from the script's
_open = io.open


class PinnedCode:
    """The run's archive of source and settings files, served in place of those on the disk."""

    def __init__(self) -> None:
        self.on_use: Callable[[str, bytes], None] = lambda *_: None
        self.on_rewrite: Callable[[str], None] = lambda _: None
        self.refusal: Callable[[str], Exception] = RuntimeError
        self.is_looping: Callable[[], bool] = lambda: False  # what the loop reads may change
        self._has_exec = False
        self._run = os.environ.get(RUN_VARIABLE, "")
        self._rewritten: set[str] = set()  # by the job itself
        self._names: dict[str, str] = {}
        with contextlib.suppress(KeyError, OSError, zipfile.BadZipFile):
            packed = Path(os.environ[ARCHIVE_VARIABLE]).read_bytes()
            self._archive, root = zipfile.ZipFile(io.BytesIO(packed)), os.environ[WORKDIR_VARIABLE]
            self._names = {str(Path(root, name)): name for name in self._archive.namelist()}
        self._files = {Path(path).name for path in self._names}
        self._folders = {part for path in self._names for part in Path(path).parent.parts}

    def source(self, path: object) -> bytes | None:
        """Return a source file's pinned content, or None if the file is not pinned."""
        if (
            not (full := self._pinned(path))
            or full in self._rewritten
            or not full.endswith(_SOURCES)
        ):
            return None
        text, content = _text(path), self._archive.read(self._names[full])
        # The marker is looked up only now, as NFS would cache its absence.
        if _on_disk(full) != content and os.path.exists(self._marker(full)):  # noqa: PTH110
            return None
        self.on_use(full, content)
        with contextlib.suppress(SyntaxError, UnicodeError):
            lines = io.StringIO(importlib.util.decode_source(content)).readlines()
            # With no time, tracebacks and `inspect` never look at the disk again.
            for name in (text, str(Path(text).absolute())):
                linecache.cache[name] = (len(content), None, lines, name)
        if b"exec(" in content:
            self._has_exec = True
            builtins.open = io.open = self._open
        return content

    def if_changed(self, path: object) -> bytes | None:
        """Return a source file's pinned content only if the disk now has something else."""
        content = self.source(path)
        return None if content is None or _on_disk(str(path)) == content else content

    def _settings(self, path: object) -> Path | None:
        """Return a copy of a settings file as the run first read it, if it has been edited."""
        full = self._pinned(path)
        if not full or full.endswith(_SOURCES) or self.is_looping():
            return None
        content = self._archive.read(self._names[full])
        if _on_disk(full) == content or os.path.exists(self._marker(full)):  # noqa: PTH110
            return None
        folder, stamp = Path(os.environ[ARCHIVE_VARIABLE]).parent, f"{zlib.crc32(content):08x}"
        # Or it was made or edited between the packing and the first read.
        if _first_read(folder, self._names[full]) != f"{len(content)}-{stamp}":
            return None
        copy = folder / f"{stamp}-{Path(full).name}"
        with contextlib.suppress(OSError):  # the change is then noticed, and ends the run
            if not copy.exists():
                (draft := folder / f".{os.urandom(8).hex()}").write_bytes(content)
                draft.replace(copy)
            return copy
        return None

    def before_write(self, path: object, moved_from: object = None) -> None:
        """Unpin a file that the job itself writes, with a marker beside it for other workers."""
        if full := self._pinned(path):
            self._unpin(full, full)
        elif (draft := _text(moved_from)) and _text(path).rpartition("/")[2] in self._folders:
            folder = f"{os.path.realpath(_text(path))}/"
            for full in (name for name in self._names if name.startswith(folder)):
                self._unpin(full, str(Path(draft, full[len(folder) :])))

    def _unpin(self, full: str, now_at: str) -> None:
        marker = self._marker(now_at)
        try:
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
        except OSError as error:
            if not os.access(now_at, os.W_OK):  # the call itself is about to say what is wrong
                return
            raise self.refusal(
                f"The job writes {full}, which is part of the run's code, and its other workers "
                f"cannot be told to use the new one: {marker.parent}: {error.strerror}. Make that "
                "folder writable, or delete the file before the run."
            ) from None
        self._rewritten.add(full)
        self.on_rewrite(full)
        with contextlib.suppress(OSError):
            for old in marker.parent.glob("*.regrow-*"):
                if old.stat().st_mtime < time.time() - _MARKER_SECONDS:
                    old.unlink()

    def _marker(self, full: str) -> Path:
        return Path(full).parent / "__pycache__" / f"{Path(full).name}.regrow-{self._run}"

    def _pinned(self, path: object) -> str | None:
        if (text := _text(path)).rpartition("/")[2] not in self._files:
            return None
        full = os.path.abspath(text)  # noqa: PTH100 - it also takes `..` out
        full = full if full in self._names else os.path.realpath(text)
        return full if full in self._names else None

    def install(self) -> None:
        """Make imports, `runpy` and `open` use the pinned files."""
        if not self._names:
            return
        if not all(name.endswith(_SOURCES) for name in self._files):
            builtins.open = io.open = self._open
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
        """Find a pinned module that has since been deleted or moved."""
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
        """Run a script's pinned source in the module `main`."""
        path = Path(script).absolute()
        sys.path.insert(0, str(path.resolve().parent))
        main.__file__ = str(path)
        content = self.source(path)
        content = path.read_bytes() if content is None else content
        exec(compile(content, path, "exec", dont_inherit=True), vars(main))

    def _open(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        """Replace `open`, for settings files and for `exec(open("config.py").read())`."""
        if mode not in ("r", "rt", "rb"):
            return _open(file, mode, *args, **options)
        if not self._has_exec or (content := self.if_changed(file)) is None:
            return _open(self._settings(file) or file, mode, *args, **options)
        if mode == "rb":
            return io.BytesIO(content)
        return io.StringIO(importlib.util.decode_source(content))


def _text(path: object) -> str:
    return os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""


def _on_disk(path: str) -> bytes | None:
    with contextlib.suppress(OSError), _open(os.open(path, os.O_RDONLY | _OWN_READ), "rb") as file:
        return file.read()
    return None


def _first_read(folder: Path, name: str) -> str | None:
    """Return a file's stamp from when the run first read it, or None if it is meant to change."""
    record = json.loads(_on_disk(f"{folder}/record.json") or "{}")
    lines = (_on_disk(f"{folder}/uses.jsonl") or b"").split(b"\n")[:-1]
    stamps = [record["data"][name]] if name in record.get("data", ()) else []
    for line in lines:
        with contextlib.suppress(ValueError):  # cut short by a full disk
            stamps += [use["stamp"]] if (use := json.loads(line))["name"] == name else []
    is_fixed = stamps and all(stamps) and name not in record.get("varying", ())
    return stamps[0] if is_fixed else None


def _watch_files(code: PinnedCode, on_access: Callable[..., None]) -> None:
    def opened(_: object, args: Any) -> None:
        if writes := args[2] & (os.O_WRONLY | os.O_RDWR):
            code.before_write(args[0])
        if writes or not args[2] & _OWN_READ:
            on_access(args[0], writes=writes)

    def moved(_: object, args: Any) -> None:
        code.before_write(args[1], args[0])
        on_access(args[1], writes=True)

    def linked(_: object, args: Any) -> None:
        code.before_write(args[1])

    handlers = {"open": opened, "os.rename": moved, "os.link": linked, "os.symlink": linked}
    # Even `id` is an audit event, and a Python function would be called for each. So an event is
    # set as an attribute, which runs Python only for these, and any other is dropped at once.
    events = type("Events", (), {name: property(fset=one) for name, one in handlers.items()})()
    sys.addaudithook(functools.partial(setattr, events))
    sys.addaudithook(vars(events).pop)


def start(*, watch: bool) -> PinnedCode:
    """Pin the job's code in this interpreter. With `watch`, also record the files that it reads."""
    code = PinnedCode()
    reads: InputTracker | None = None
    code.install()
    if watch:
        with contextlib.suppress(ImportError, KeyError):
            from regrow.infra.agent.common import lazy_modules

            module = importlib.import_module(lazy_modules.FILE_READS)
            reads = module.start(os.environ[WORKDIR_VARIABLE])
            assert reads
            code.on_use, code.on_rewrite = reads.imported, reads.rewritten
            code.refusal, code.is_looping = module.BadInput, module.is_looping
    _watch_files(code, reads.on_open if reads else lambda *_, **__: None)
    return code


def claim_frameworks() -> bool:
    """Return whether this process is to patch the frameworks. Those that it starts are not."""
    if os.environ.get(FRAMEWORKS_VARIABLE) == ANY_PROCESS:
        os.environ[FRAMEWORKS_VARIABLE] = str(os.getpid())  # which holds across an exec
    return os.environ.get(FRAMEWORKS_VARIABLE) == str(os.getpid())


def _hook_frameworks() -> None:
    from regrow.infra.agent.common import lazy_modules

    def is_wanted() -> bool:  # the agent could not know which script the command would run
        from regrow.infra.agent.workers import script_source

        return not script_source.running_script_manages_state()

    importlib.import_module(lazy_modules.FRAMEWORK_HOOKS).install(is_wanted)


def _customize() -> None:
    """Act as `sitecustomize`.

    Python reads a script by itself, so one that has changed is run through this file.
    """
    if is_worker := WATCH_VARIABLE in os.environ:
        with contextlib.suppress(ImportError):
            from regrow.infra.system import debug_log

            debug_log.configure_worker()
    code, here = start(watch=is_worker), Path(__file__).parent
    argv = getattr(sys, "orig_argv", None)
    if argv and code.if_changed(sys.argv[0]) is not None:
        os.execv(sys.executable, [*argv[: -len(sys.argv)], __file__, *sys.argv])
    if is_worker and claim_frameworks():
        with contextlib.suppress(ImportError):
            _hook_frameworks()
    others = [entry for entry in sys.path if Path(entry) != here]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:  # it is hidden
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _customize()
elif __name__ == "__main__":
    del sys.argv[0]
    _ours, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    PinnedCode().run_as_main(sys.argv[0], sys.modules["__main__"])
