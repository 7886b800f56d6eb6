"""Finds a job's own source files, and packs them as they are now."""

import ast
import base64
import contextlib
import hashlib
import importlib.util
import io
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.core.recovery import script_interface
from regrow.core.reproducibility import file_checksums, generated_files
from regrow.infra.state.home import home

_ENDINGS = (".py", ".sh")
# The archive travels to each node in one message.
_MOST_BYTES, _MOST_FILE_BYTES, _MOST_USED = 16 * 2**20, 2 * 2**20, 1000
# For files that no import statement names. A folder of a million images must cost no time.
_NEARBY_BYTES, _NEARBY_FILES, _ENTRIES, _ENTRIES_PER_FOLDER = 4 * 2**20, 1000, 10_000, 1000
_NOT_SOURCES = {"__pycache__", "site-packages", "dist-packages", "node_modules"}
# Parsing a few hundred modules would take seconds, and a name too many does no harm.
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:\\\n|[\w., \t])*)",
    re.MULTILINE,
)
# Other JSON is data, or a record that some tool keeps up to date.
_SETTINGS = re.compile(r".*\.(ya?ml|toml|ini|cfg|gin)|.*(conf|cfg|setting|param|args).*\.json")
_SECRET = re.compile(
    rb"(?i)passw|secret|credential|(api|access|private)[_-]?key|token[\"']?[ \t]*[:=]|://\S+:\S+@"
)
_MAY_ATTACH = re.compile(rb"regrow|Trainer|LightningCLI")
_WORD = re.compile(r"[\w./-]+")
_QUOTED = re.compile(r"""["']([\w./ -]{1,200})["']""")


def name_of(path: Path, workdir: str) -> str:
    """Return a file's name in the archive: relative, if the file is in the working folder."""
    return str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)


def is_packed_on_node(spec: JobSpec) -> bool:
    """Return whether a node must pack the code, as it may be in an image or come from `setup`."""
    return bool(spec.provider.traits.code != "shared" or (spec.own_machines and spec.setup))


class Sources:
    """A job's source files. `used` has the command's files, and all that their imports lead to."""

    def __init__(self, spec: JobSpec) -> None:
        self._workdir, self._spec = Path(spec.workdir), spec
        given = spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        self._roots = [self._at(one) for one in [".", *given.split(os.pathsep)]]
        self._packages: list[Path] = []
        self._searched: set[tuple[Path, str]] = set()
        self._installed: dict[str, list[Path]] = {}
        self._pending: list[Path] = []
        self._bytes_left = _MOST_BYTES
        self.used: dict[Path, bytes] = {}
        self.written: set[Path] = set()  # by the job itself, as its code says
        self._patched: set[Path] = set()
        if not spec.recipe:
            for word in spec.command:  # as after `bash -c`
                self._note_writes(word, shell=True)
            self._follow_command(" ".join(spec.command), self._workdir)
            if (script := self._at(parse_command(spec.command).target)).suffix in _ENDINGS:
                self._add_script(script)  # its name may have any character
        for path in self._pending:  # grows as imports are found
            if len(self.used) >= _MOST_USED:
                break
            if path not in self.used and (content := self._read(path)) is not None:
                self.used[path] = content
                follow = self._follow_imports if path.suffix == ".py" else self._follow_script
                follow(text := content.decode(errors="replace"), path.parent)
                self._note_writes(text, shell=path.suffix != ".py")

    def pack(self) -> str:
        """Return a base64 zip archive, with nearby files too, for any dynamic imports."""
        files = {**self.used}
        self._bytes_left = min(self._bytes_left, _NEARBY_BYTES)
        for path in islice(self._nearby(), _NEARBY_FILES if self.used else 0):
            if path not in files and (content := self._read(path)) is not None:
                files[path] = content
        files |= self._settings()
        for path in self.written | self._patched:  # the workers must get what the job makes
            files.pop(path, None)
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path, content in files.items():
                with contextlib.suppress(UnicodeError):  # no module has such a name
                    archive.writestr(name_of(path, str(self._workdir)), content)
        return base64.b64encode(packed.getvalue()).decode()

    def checksum(self) -> str:
        """Return a checksum of the contents alone, as the paths may differ on another machine."""
        own = (one for path, one in self.used.items() if path not in self.written)
        digests = sorted(hashlib.sha256(content).digest() for content in own)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def named_files(self, words: list[str], endings: tuple[str, ...]) -> list[Path]:
        """Return the files with these endings that the code or `words` name literally."""
        texts = [content.decode(errors="replace") for content in self.used.values()]
        names = [name for text in texts for name in _QUOTED.findall(text)]
        names += [word.rpartition("=")[2] for word in words]
        paths = {self._at(name) for name in names if name.endswith(endings)}
        return sorted(filter(os.path.isfile, paths))

    def _settings(self) -> dict[Path, bytes]:
        """Return the settings files, but none for an unprotected loop, which may reread them."""
        if not (any(b"resilient" in one for one in self.used.values()) or self._looks_protected()):
            return {}
        named = self.named_files(self._spec.command, file_checksums.SETTINGS)
        found = {path: self._read(path) for path in named if _SETTINGS.fullmatch(path.name)}
        secrets = [name.encode() for name in self._spec.secrets]  # as in the job file itself
        return {
            path: content
            for path, content in found.items()
            if content and not _SECRET.search(path.name.encode() + b" " + content)
            if not any(name in content for name in secrets)
        }

    def _looks_protected(self) -> bool:
        trees = []
        for content in filter(_MAY_ATTACH.search, self.used.values()):
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                trees.append(ast.parse(content))
        return script_interface.looks_protected(trees, frameworks=self._spec.protect_frameworks)

    def _note_writes(self, text: str, *, shell: bool) -> None:
        self.written.update(map(self._at, generated_files.written(text, shell=shell)))
        self._patched.update(map(self._at, generated_files.patched(text) if shell else []))

    def _at(self, name: str, folder: Path | None = None) -> Path:
        return Path(os.path.normpath((folder or self._workdir) / name))

    def _read(self, path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= min(self._bytes_left, _MOST_FILE_BYTES):
                self._bytes_left -= len(content := path.read_bytes())
                return content
        return None

    def _add_script(self, path: Path) -> None:
        if os.path.isfile(path):  # noqa: PTH113 - Path's raises on a name that is too long
            self._pending.append(path)
            self._add_root(path.resolve().parent)

    def _add_root(self, folder: Path) -> None:
        if folder not in self._roots and os.path.isdir(folder):  # noqa: PTH112
            self._roots.append(folder)

    def _follow_script(self, text: str, folder: Path) -> None:
        self._follow_command(text, folder)
        self._follow_command(text, self._workdir)

    def _follow_command(self, text: str, folder: Path) -> None:
        words = _WORD.findall(text)
        for before, word in zip(["", *words], words, strict=False):
            if word.endswith(_ENDINGS):
                self._add_script(self._at(word, folder))
            elif before == "-m":
                self._find_module(f"{word}.__main__")

    def _follow_imports(self, text: str, folder: Path) -> None:
        for line in (line for line in text.splitlines() if "sys.path" in line):
            bases = [folder, *folder.parents[:2], self._workdir]
            for name in [".", *_QUOTED.findall(line)]:
                for base in bases:
                    self._add_root(self._at(name, base))
        for module, names in _IMPORT.findall(text):
            level = len(module) - len(module.lstrip("."))
            within = self._at("../" * (level - 1), folder) if level else None
            for name in ["", *re.findall(r"[\w.]+", names)]:
                self._find_module(f"{module}.{name}", within)

    def _find_module(self, module: str, within: Path | None = None) -> None:
        if not (parts := [part for part in module.split(".") if part]) or "/" in module:
            return
        for root in [within] if within else [*self._roots, *self._editable(parts[0])]:
            if (root, module) in self._searched or (parts[0] == "regrow" and not within):
                continue
            self._searched.add((root, module))
            for depth in range(1, len(parts) + 1):
                stem = root.joinpath(*parts[:depth])
                self._pending += filter(os.path.isfile, [Path(f"{stem}.py"), stem / "__init__.py"])
                if not os.path.isdir(stem):  # noqa: PTH112
                    break
                self._packages += [stem] if stem not in self._packages else []

    def _editable(self, name: str) -> list[Path]:
        """Locate a package that `pip install -e` has installed, without running any of it."""
        if name not in self._installed:
            self._installed[name] = []
            with contextlib.suppress(ImportError, ValueError):
                found = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
                if found and found.origin and not _NOT_SOURCES & {*Path(found.origin).parts}:
                    depth = 1 if found.submodule_search_locations else 0
                    self._installed[name] = [*Path(found.origin).parents[depth : depth + 1]]
        return self._installed[name]

    def _nearby(self) -> Iterator[Path]:
        """Yield the source files around those that are used, the nearest first."""
        folders = [*{path.parent: None for path in self.used}, self._workdir, *self._packages]
        seen, left = {home()}, _ENTRIES
        for folder in folders:  # grows
            if left <= 0:
                return
            if folder in seen:
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = {one.name: one for one in islice(listing, _ENTRIES_PER_FOLDER)}
                left -= len(entries) + 1
                if entries.keys() & {"pyvenv.cfg", "conda-meta"} and folder != self._workdir:
                    continue
                for name, entry in sorted(entries.items()):
                    if name.endswith(_ENDINGS):
                        yield folder / name
                    elif name[0] != "." and name not in _NOT_SOURCES and entry.is_dir():
                        folders.append(folder / name)
