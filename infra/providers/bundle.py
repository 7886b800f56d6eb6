"""Archives of the job's code and of Regrow itself, for machines that have neither."""

import base64
import hashlib
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from regrow.core.common.errors import BadInput
from regrow.core.common.package import PACKAGE_ROOT
from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.infra.state.home import home
from regrow.infra.system.files import matches

Members = Mapping[str, Path | bytes]

_MAX_BYTES = 2**30
_ALWAYS_IGNORED = {".git", "__pycache__"}
# A node is spared the controller's libraries. It gets torch last, as `setup` may choose a build.
_NOT_ON_NODES = {
    *("cryptography", "httpx", "jinja2", "matplotlib", "numpy", "pillow", "prefect"),
    *("prometheus-client", "rich", "torch", "typer"),
}


class _Rules(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec


def code_files(spec: JobSpec) -> dict[str, Path]:
    """List the files of the working folder as git would see them, with links followed."""
    root = Path(spec.workdir)
    try:
        files = {str(p.relative_to(root)): p for p in _walk(root, _inherited_rules(root), ())}
        sizes = {name: path.stat().st_size for name, path in files.items()}
    except OSError as error:
        problem = f"cannot read {error.filename} ({error.strerror})"
        raise BadInput(f"workdir: {problem}. Add it to .gitignore.") from None
    if (total := sum(sizes.values())) > _MAX_BYTES:
        largest = ", ".join(sorted(sizes, key=lambda name: -sizes[name])[:3])
        raise BadInput(
            f"workdir: {root} holds {total / 2**30:.1f} GiB, and at most 1 GiB is sent to the "
            f"nodes. Keep data in S3, and add it to .gitignore. The largest files: {largest}."
        )
    command = parse_command(spec.command)
    script = os.path.relpath(root / command.target, root)
    is_file = command.kind == "script" or (command.kind == "program" and "/" in command.target)
    on_the_image = Path(command.target).is_absolute() and script.startswith("../")
    if is_file and not on_the_image and script not in files:
        raise BadInput(
            f"command: {command.target!r} would not reach the nodes, which get only what is in "
            f"{root} and not in .gitignore. Change `workdir` or .gitignore."
        )
    _require_recipe_files(spec, files)
    return files


def _require_recipe_files(spec: JobSpec, files: Members) -> None:
    """An absolute path is the node's own."""
    sent = {str(place) for name in files for place in (name, *Path(name).parents)}
    for key, given in spec.recipe.paths() if spec.recipe else ():
        for found in matches(Path(spec.workdir), given):
            if not Path(found).is_absolute() and os.path.normpath(found) not in sent:
                raise BadInput(
                    f"recipe.{key}: {found!r} would not reach the nodes, which get only what is "
                    f"in {spec.workdir} and not in .gitignore. Change `workdir` or .gitignore, or "
                    "name a place that the nodes can read."
                )


def _inherited_rules(root: Path) -> list[_Rules]:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = [*_read(top, ".git/info/exclude"), *(r for one in above for r in _read(one))]
    # A folder that its repository ignores altogether is no part of that repository.
    hidden = any(_is_ignored(one, rules) for one in (*above, root) if one != top)
    return [] if hidden else rules


def _read(folder: Path, name: str = ".gitignore") -> list[_Rules]:
    if not (folder / name).is_file():
        return []
    lines = (folder / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    try:
        return [_Rules(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise BadInput(f"{folder / name}: {error}. Correct that line.") from None


def _is_ignored(path: Path, rules: list[_Rules]) -> bool:
    for folder, patterns in reversed(rules):  # the nearest file decides
        if path != folder and path.is_relative_to(folder):
            name = f"{path.relative_to(folder)}{'/' * path.is_dir()}"
            if (ignored := patterns.check_file(name).include) is not None:
                return ignored
    return False


def _walk(folder: Path, rules: list[_Rules], above: tuple[Path, ...]) -> Iterator[Path]:
    rules, above = rules + _read(folder), (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name in _ALWAYS_IGNORED or _is_ignored(path, rules):
            continue
        if path.is_file():
            if not os.access(path, os.R_OK):
                raise PermissionError(0, "Permission denied", str(path))
            yield path
        elif path.is_dir() and path.resolve() not in (*above, home()) and not _is_venv(path):
            yield from _walk(path, rules, above)


def _is_venv(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists()


def write_archive(members: Members, target: Path) -> None:
    """Write a zip file. The same members give the same bytes, so a checksum can name it."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, source in members.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = zipfile.ZIP_DEFLATED
            runs = isinstance(source, Path) and source.stat().st_mode & 0o100
            info.external_attr = (0o100755 if runs else 0o100644) << 16
            with archive.open(info, "w") as member:
                if isinstance(source, bytes):
                    member.write(source)
                else:
                    with source.open("rb") as file:
                        shutil.copyfileobj(file, member)


def extract(source: Path, folder: Path) -> None:
    """Unpack a zip file, keeping its programs executable."""
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(source) as archive:
        for info in archive.infolist():
            path = Path(archive.extract(info, folder))
            if info.external_attr >> 16 & 0o100:
                path.chmod(0o755)


def wheel() -> tuple[str, Members]:
    """Return the name and members of a wheel of the running Regrow, local edits included.

    It needs no source tree or build tool.
    """
    installed = metadata.distribution("regrow")
    info = f"regrow-{installed.version}.dist-info"
    files = {
        f"regrow/{path.relative_to(PACKAGE_ROOT)}": path.read_bytes()
        for path in _walk(Path(PACKAGE_ROOT), [], ())
    }
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    return f"regrow-{installed.version}-py3-none-any.whl", files


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def node_requirements() -> list[str]:
    """Return the libraries that a node must install before Regrow can run there."""
    always = [line for line in metadata.requires("regrow") or () if ";" not in line]
    return [line for line in always if re.split(r"[^\w.-]", line)[0] not in _NOT_ON_NODES]
