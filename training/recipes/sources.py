"""Finds the files that a recipe's `data` and `eval_data` name, on a disk or in S3."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, NoReturn

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.common.units import count
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.core.data.splits import Split, for_evaluation, splits_of

Kind = Literal["text", "lines", "tokens"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys([".txt", ".txt.gz", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz", ".json", ".json.gz"], "lines"),
    **dict.fromkeys([".bin", ".npy"], "tokens"),
}
# These hold data too, so training without them would give another model than the one that is meant.
_OTHER_DATA = re.compile(
    r"\.(parquet|pq|arrow|feather|orc|avro|csv|tsv|xlsx?|tfrecords?|mds|h5|hdf5|npz"
    r"|gz|bz2|xz|zstd?|lz4|zip|tar|tgz|7z)$|\.(jsonl|txt|parquet|tfrecords?)[-._]\w*\d$"
)
_DESCRIBES_DATA = re.compile(
    r"(readme|licen[cs]e)(\.txt)?|.*\.md|(.*[-_.])?(infos?|dict|meta|metadata|config|state|stats"
    r"|statistics|manifest|schema|index|tokenizer|vocab|map)\.json"
)
_NAMES_SHOWN = 5
_READ_BYTES = 2**20


class DataFile(NamedTuple):
    """One data file."""

    name: str
    version: str  # changes when the file does
    open: Callable[[], IO[bytes]]

    @property
    def kind(self) -> Kind | None:
        name = self.name.lower()
        return next((kind for ending, kind in _KINDS.items() if name.endswith(ending)), None)


class DataFiles(NamedTuple):
    """A recipe's data files, in the order of its locations and by name within each."""

    training: list[DataFile]
    evaluation: list[DataFile]
    remarks: list[str]  # on every file that is not used as its key says


class _Location(NamedTuple):
    files: dict[str, DataFile]  # by their paths within it
    splits: dict[str, Split | None]
    skipped: list[str]
    is_one_file: bool = False

    def training(self) -> list[DataFile]:
        return [one for path, one in self.files.items() if self.splits[path] in (None, "train")]

    def evaluation(self) -> list[DataFile]:
        return [self.files[path] for path in for_evaluation(self.splits)]


def find(recipe: RecipeSpec) -> DataFiles:
    """Sort the recipe's files into those for training and those for evaluation."""
    data = [_scan("data", location) for location in recipe.data]
    others = [_scan("eval_data", location) for location in recipe.eval_data]
    evaluation = [
        one for location in others for one in location.evaluation() or location.training()
    ]
    apart = {one.version for one in evaluation}
    training = [
        one
        for location in data
        for one in location.training()
        # Whoever names the very same files twice wants to evaluate on the training data.
        if location.is_one_file or one.version not in apart or _is_within(location, apart)
    ]
    used, remarks = {one.version for one in training}, []
    if not training:
        names = _listed([one.name for location in data for one in location.files.values()])
        raise BadInput(
            f"recipe.data: going by their names, no file is for training: {names}. Add a train "
            "split, or name the files themselves to train on them."
        )
    if not others and recipe.evaluates_on_a_split:
        evaluation = [
            one for location in data for one in location.evaluation() if one.version not in used
        ]
        remarks += remark([one.name for one in evaluation], "held out, as a split for evaluation")
    used |= {one.version for one in evaluation}
    found = [one for location in data + others for one in location.files.values()]
    remarks += remark(
        [o.name for o in found if o.version not in used], "left out, as another split"
    )
    skipped = [name for location in data + others for name in location.skipped]
    return DataFiles(training, evaluation, remarks + remark(skipped, "passed over, as no data"))


def _is_within(location: _Location, versions: set[str]) -> bool:
    return all(one.version in versions for one in location.training())


def remark(names: list[str], what: str) -> list[str]:
    """Return a note that says `what` of these files, or none if there are no files."""
    names = list(dict.fromkeys(names))
    return [f"{count(len(names), 'file')} {what}: {_listed(names)}"] if names else []


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _scan(key: str, location: str) -> _Location:
    root = location if is_s3(location) else str(Path(location).expanduser())
    found = sorted(_in_s3(root) if is_s3(location) else _on_disk(root), key=lambda one: one.name)
    if [one.name for one in found] == [root]:
        return _Location({root: _readable(key, found[0])}, {root: None}, [], is_one_file=True)
    is_pattern = glob.has_magic(root) and not os.path.isdir(root)  # noqa: PTH112
    start = re.split(r"[^/]*[*?\[]", root)[0] if is_pattern else f"{root}/"
    # A pattern that gives an ending asks for such files, whatever they are called.
    has_ending = is_pattern and not root.endswith("*")
    data = [one for one in found if has_ending or _may_be_data(one)]
    files = {one.name.removeprefix(start): _readable(key, one) for one in data}
    if not files:
        raise BadInput(
            f"recipe.{key}: no data is found at {location}. Name a file, a pattern, or a folder "
            "that holds .txt, .jsonl, .json, .bin or .npy files."
        )
    splits = splits_of({path: one.kind == "text" for path, one in files.items()})
    if is_pattern and len(set(splits.values())) == 1:  # it has picked that split
        splits = dict.fromkeys(splits)
    return _Location(
        files, splits, sorted({one.name for one in found} - {one.name for one in data})
    )


def _may_be_data(file: DataFile) -> bool:
    name = file.name.rpartition("/")[2].lower()
    return bool(file.kind or _OTHER_DATA.search(name)) and not _DESCRIBES_DATA.fullmatch(name)


def _readable(key: str, file: DataFile) -> DataFile:
    if not file.kind:
        raise BadInput(
            f"recipe.{key}: {file.name} cannot be read. A name must end in .txt for text, .jsonl "
            "or .json for records, or .bin or .npy for token ids. Unpack or convert it (a table "
            "with `datasets`' to_json), or leave it out with a pattern such as data/*.jsonl."
        )
    return file


def _on_disk(location: str) -> Iterator[DataFile]:
    """List the matching files. A folder that a pattern matches counts with its files, as in S3."""
    names = [location] if os.path.lexists(location) else glob.glob(location, recursive=True)  # noqa: PTH207
    for path in {file for name in names for file in _files_at(Path(name))}:
        try:
            stats = path.stat()
        except OSError as error:  # a link to nothing
            stats = path.lstat()
            if _may_be_data(DataFile(str(path), "", io.BytesIO)):
                _refuse(error)
        version = f"{os.path.realpath(path)} {stats.st_size} {stats.st_mtime_ns}"
        yield DataFile(str(path), version, partial(_open, path))


def _files_at(path: Path) -> Iterator[Path]:
    """Walk a folder, leaving out hidden files and folders, which belong to tools."""
    if not path.is_dir():
        yield path
        return
    for folder, folders, files in os.walk(path, onerror=_refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in files if not name.startswith("."))


def _open(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        _refuse(error)


def _refuse(error: OSError) -> NoReturn:
    problem = f"{error.filename} cannot be read: {error.strerror}"
    raise BadInput(f"{problem}. Check its rights, and where it links to.") from None


def _in_s3(location: str) -> Iterator[DataFile]:
    start = re.split(r"[*?\[]", location)[0]
    for one in import_module("regrow.training.data.s3_files").find(location, ("",)):
        if "/." not in one.name.removeprefix(start):
            yield DataFile(one.name, f"{one.name} {one.tag}", partial(_open_remote, one))


def _open_remote(file: Any) -> IO[bytes]:
    return io.BufferedReader(_RemoteStream(file), _READ_BYTES)


class _RemoteStream(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._file.size)
        data = self._file.read(self._at, stop) if stop > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
