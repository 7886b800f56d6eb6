"""Routes each worker's output as torchrun's logging flags ask."""

import re
from collections.abc import Mapping
from string import Template
from typing import NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.compat.torchrun import spelled

STDOUT, STDERR = 1, 2  # as descriptors, and as the bits of --tee and --redirects
STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_EVERY_RANK = -1


class LogRoute(NamedTuple):
    """Where one output stream of one worker goes."""

    to_file: bool
    to_console: bool
    prefix: str  # of each line on the console
    filters: list[str]  # a line that holds one is also kept in the attempt's filtered log


class LogOptions(NamedTuple):
    """The values of torchrun's logging flags."""

    folder: str | None
    role: str
    redirects: Mapping[int, int]
    tee: Mapping[int, int]
    shown: frozenset[int]  # local ranks; none stands for all
    filters: Mapping[int, list[str]]
    template: str

    @property
    def writes_files(self) -> bool:
        return any([*self.redirects.values(), *self.tee.values()])

    def route(self, stream: int, local_rank: int, rank: int) -> LogRoute:
        """Return where a worker's standard output or error goes."""
        redirected, teed = (
            bool(choice.get(local_rank, choice.get(_EVERY_RANK, 0)) & stream)
            for choice in (self.redirects, self.tee)
        )
        shown = not self.shown or local_rank in self.shown
        names = {"role_name": self.role, "local_rank": local_rank, "rank": rank}
        return LogRoute(
            to_file=redirected or teed,
            to_console=shown and (teed or not redirected),
            prefix=Template(self.template).safe_substitute(names) if teed else "",
            filters=self.filters[stream] if teed and shown else [],
        )


def parse_logs(flags: Mapping[str, str], variables: Mapping[str, str]) -> LogOptions:
    """Validate torchrun's logging flags."""
    shown = flags.get("local_ranks_filter", "").replace(" ", "")
    if not re.fullmatch(r"([0-9]{1,9}(,[0-9]{1,9})*)?", shown):
        raise BadInput(
            f"--local-ranks-filter {shown!r:.40}: it must be local ranks with commas between. "
            "Write 0,1, say."
        )
    template = variables.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return LogOptions(
        folder=flags.get("log_dir"),
        role=flags.get("role", "default"),
        redirects=_streams(flags, "redirects"),
        tee=_streams(flags, "tee"),
        shown=frozenset(map(int, filter(None, shown.split(",")))),
        filters={
            stream: _listed(flags.get(f"duplicate_{name}_filters", ""))
            for stream, name in STREAM_NAMES.items()
        },
        template=template or "[${role_name}${local_rank}]:",
    )


def _streams(flags: Mapping[str, str], flag: str) -> dict[int, int]:
    text = flags.get(flag, "0").strip()
    if re.fullmatch(r"[0-3]", text):
        return {_EVERY_RANK: int(text)}
    if not re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        raise BadInput(
            f"{spelled(flag)} {text!r:.40}: it must be 0 (nothing), 1 (stdout), 2 (stderr) or 3 "
            "(both), or such a number for each local rank. Write 3, say, or 0:1,1:3."
        )
    return {int(pair[:-2]): int(pair[-1]) for pair in text.split(",")}


def _listed(text: str) -> list[str]:
    """Split a text at commas. Two commas stand for one that is part of an item."""
    return [one.replace(",,", ",") for one in re.findall(r"(?:,,|[^,])+", text)]
