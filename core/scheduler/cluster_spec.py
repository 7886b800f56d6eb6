"""The schema of a cluster file."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from regrow.core.common.fields import Section, Text
from regrow.core.common.units import Seconds, Whole
from regrow.core.config.check_spec import CheckSpec
from regrow.core.config.priority import MAX_PRIORITY, NUMBER, Priority
from regrow.core.config.providers.registry import LocalSpec, ProviderSpec
from regrow.core.config.spec import Variable, check_name

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SHARING = {
    "lendandborrow": "lend_and_borrow",
    "lend": "lend",
    "dontlend": "dont_lend",
    "donotlend": "dont_lend",
}
_DAY_GROUPS = {"weekdays": "mon-fri", "weekends": "sat-sun", "daily": "mon-sun"}


def _parse_sharing(value: object) -> str:
    if sharing := _SHARING.get(re.sub(r"[\s_'-]", "", str(value).lower())):
        return sharing
    raise ValueError("must be lend_and_borrow, lend or dont_lend")


def _parse_limit(value: object) -> int | str:
    if match := re.fullmatch(r"([0-9]{1,9})\s*(%?)", str(value).strip()):
        return f"{int(match[1])}%" if match[2] else int(match[1])
    raise ValueError("must be a number of nodes, or a share of the quota: 4, 50%")


def _refuse_number(name: str) -> str:
    if NUMBER.fullmatch(name):
        raise ValueError("would be read as a priority itself. Write the name first: {urgent: 100}")
    return name


def _parse_time(value: object) -> str:
    match = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(?::00)?", str(value).strip())
    if match and (time := f"{int(match[1]):02}:{match[2]}") <= "24:00":
        return time
    raise ValueError("must be a time of day on the 24-hour clock, such as 08:00 or 20:30")


def _day_number(word: str) -> int:
    for number, day in enumerate(DAYS):
        if len(word) >= 3 and day.startswith(word):
            return number
    raise ValueError("must be days of the week, such as mon-fri or [sat, sun]")


def _parse_days(value: object) -> list[str]:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    numbers: set[int] = set()
    for word in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text.lower()).strip(", ")):
        first, dash, last = _DAY_GROUPS.get(word, word).partition("-")
        begin, end = _day_number(first), _day_number(last if dash else first)
        numbers |= {(begin + step) % 7 for step in range((end - begin) % 7 + 1)}
    return [DAYS[number] for number in sorted(numbers)]


Name = Annotated[str, AfterValidator(check_name)]
TimeOfDay = Annotated[str, BeforeValidator(_parse_time)]


class TeamSpec(Section):
    """A team's quota, and whether it lends and borrows nodes."""

    quota: Whole = Field(ge=0)
    sharing: Annotated[
        Literal["lend_and_borrow", "lend", "dont_lend"], BeforeValidator(_parse_sharing)
    ] = "lend_and_borrow"
    borrow_limit: Annotated[int | str, PlainValidator(_parse_limit)] | None = None
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)

    @property
    def lends(self) -> bool:
        return self.sharing != "dont_lend"

    @property
    def may_borrow(self) -> int | None:
        """How many nodes the team may borrow, or None for no limit."""
        if self.sharing != "lend_and_borrow":
            return 0
        if isinstance(self.borrow_limit, str):
            return self.quota * int(self.borrow_limit.removesuffix("%")) // 100
        return self.borrow_limit

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.borrow_limit and self.sharing != "lend_and_borrow":
            raise ValueError(
                f"has a `borrow_limit`, but with `sharing: {self.sharing}` it never borrows. "
                "Remove either"
            )
        return self


class ClaimSpec(Section):
    """Nodes reserved for another workload.

    It holds them from `start` to `end`, for `duration` after each `cron` time, or always.
    """

    name: Name
    nodes: Whole = Field(ge=1)
    team: Name | None = None
    priority: Priority | None = None
    start: TimeOfDay | None = None
    end: TimeOfDay | None = None
    days: Annotated[list[str], BeforeValidator(_parse_days)] | None = None
    cron: Text | None = None
    duration: Seconds | None = None
    timezone: Text = "UTC"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.cron and (self.start or self.end or self.days):
            raise ValueError("has both `cron` and a daily window. Keep one")
        for one, other in [("start", "end"), ("cron", "duration")]:
            for given, missing in [(one, other), (other, one)]:
                if getattr(self, given) and not getattr(self, missing):
                    raise ValueError(f"has `{given}` but no `{missing}`. Add it")
        if self.start and self.start == self.end:
            raise ValueError(f"has {self.start} as `start` and `end`. For whole days, omit both")
        return self


class ClusterSpec(Section):
    """A shared cluster: its nodes, teams, priority classes and claims."""

    name: Name
    nodes: Whole = Field(ge=1, le=100_000)
    spares: Whole = Field(default=0, ge=0)
    provider: ProviderSpec = LocalSpec()
    teams: dict[Name, TeamSpec] = {}
    priority_classes: dict[
        Annotated[Name, AfterValidator(_refuse_number)],
        Annotated[Whole, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)],
    ] = {}
    grace: Seconds = 600.0
    claims: list[ClaimSpec] = []
    setup: Text | None = None
    python: Text = "python3"
    env: dict[Variable, Text] = {}
    checks: CheckSpec = CheckSpec()

    @property
    def unassigned(self) -> int:
        """The nodes in no team's quota. They are the quota of the jobs that name no team."""
        return self.nodes - sum(team.quota for team in self.teams.values())

    def team(self, name: str | None) -> TeamSpec:
        """Return a team's settings. None stands for the jobs that name no team."""
        return TeamSpec(quota=self.unassigned) if name is None else self.teams[name]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.unassigned < 0:
            quotas = ", ".join(f"{name} {team.quota}" for name, team in self.teams.items())
            raise ValueError(
                f"teams: the quotas add up to {self.nodes - self.unassigned} nodes ({quotas}), and "
                f"the cluster has {self.nodes}. Lower them by {-self.unassigned}, or raise `nodes`"
            )
        names = [claim.name for claim in self.claims]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"claims: two are named {twice[0]!r}. Rename one")
        return self
