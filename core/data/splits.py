"""Infers from a file's path which split of a dataset it is in."""

import re
from collections.abc import Mapping
from typing import Literal

Split = Literal["train", "validation", "test"]

_WORDS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout", "holdout"], "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:set|data)?(?![a-z])")
_ALONE = re.compile(rf"{_WORD.pattern}[-_\d]*(?:of[-_\d]+)?")


def splits_of(is_prose: Mapping[str, bool]) -> dict[str, Split | None]:
    """Return the split of each path within a folder, given which files are prose.

    An essay may be called `how-to-test.txt`. So where no file is named for training, prose is in a
    split only if its name says nothing else.
    """
    splits = {path: _named(path) or _mentioned(path) for path in is_prose}
    if "train" in splits.values():
        return splits
    plain = {path: None if "testing" in path.lower() else _named(path) for path in is_prose}
    return {path: plain[path] if is_prose[path] else splits[path] for path in splits}


def for_evaluation(splits: Mapping[str, Split | None]) -> list[str]:
    """Return the validation files, or the test files if there are none."""
    wanted = "validation" if "validation" in splits.values() else "test"
    return [path for path, split in splits.items() if split == wanted]


def _named(path: str) -> Split | None:
    """Go by the innermost name that is only a split's."""
    *folders, file = path.lower().split("/")
    names = [file.partition(".")[0], *reversed(folders)]
    return next((_WORDS[found[1]] for name in names if (found := _ALONE.fullmatch(name))), None)


def _mentioned(path: str) -> Split | None:
    """Go by the last split that the path mentions, as in `unit_test_train.jsonl`."""
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower())
    return _WORDS[words[-1]] if words else None
