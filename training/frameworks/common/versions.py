"""The releases of a library with which its adapter is known to work."""

import re
from typing import NamedTuple


class KnownReleases(NamedTuple):
    """A range of major and minor versions. It includes both ends, with all their patch releases."""

    oldest: tuple[int, int]
    newest: tuple[int, int]

    def includes(self, version: str) -> bool:
        """Whether a version such as `5.27.1` or `2.6.0rc1` is in the range."""
        match = re.match(r"(\d+)\.(\d+)", version)
        return match is not None and self.oldest <= (int(match[1]), int(match[2])) <= self.newest

    def __str__(self) -> str:
        return " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in self))
