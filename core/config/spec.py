"""The schema of a job, as a job file or the command line describes it."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from regrow.core.common.fields import LocalPath, Location, Section, Text, is_s3, split_command
from regrow.core.common.units import (
    Bytes,
    Every,
    EveryOrAuto,
    Price,
    Seconds,
    SnapshotEvery,
    Whole,
    whole_number,
)
from regrow.core.config.command import RECIPE_MODULE, command_stem, recipe_command
from regrow.core.config.elastic_spec import ElasticSpec
from regrow.core.config.health_spec import HealthSpec
from regrow.core.config.metrics_spec import MetricsSpec
from regrow.core.config.priority import Priority
from regrow.core.config.providers.aws import AwsSpec
from regrow.core.config.providers.base import RemoteSpec
from regrow.core.config.providers.registry import LaunchSpec, LocalSpec, ProviderSpec
from regrow.core.config.recipe_spec import RecipeSpec

_SET_BY_REGROW = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def check_name(name: str) -> str:
    """Validate a name. It becomes a folder, so it must not leave its parent or look like a flag."""
    if not re.fullmatch(r"\w[\w.-]{0,62}", name := unicodedata.normalize("NFC", name)):
        raise ValueError(
            "must be 1 to 63 letters, digits, '_', '.' or '-', and not start with '.' or '-'"
        )
    return name


def name_from_stem(stem: str) -> str:
    """Turn a file's stem into a valid job name."""
    return re.sub(r"[^\w.-]+", "-", unicodedata.normalize("NFC", stem)).strip(".-")[:63] or "job"


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be a variable's name: letters, digits and '_', with no value")
    return name


def _refuse_rank_variables(name: str) -> str:
    if name in _SET_BY_REGROW:
        raise ValueError("is set by Regrow for each worker. Remove it")
    return name


def _refuse_launcher(words: list[str]) -> list[str]:
    if command_stem(words) in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        raise ValueError(
            "starts a launcher, and Regrow is the launcher. Leave torchrun out: name the script, "
            "and set `nodes` and `procs_per_node`"
        )
    return words


def _parse_procs(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    if (number := whole_number(value) or 0) > 0:
        return number
    raise ValueError("must be `auto` or a whole number, at least 1")


def _check_heartbeat(seconds: float) -> float:
    if seconds < 0.5:
        raise ValueError("must be at least 0.5s, or a busy node would pass for a silent one")
    return seconds


Variable = Annotated[str, AfterValidator(_check_variable)]


class CheckpointSpec(Section):
    """Where and how often checkpoints and in-memory snapshots are saved."""

    path: Location | None = None
    every: EveryOrAuto = None
    keep: Whole = Field(default=3, ge=1)
    keep_every: Every | None = None
    snapshot_every: SnapshotEvery = None
    snapshot_memory: Bytes | None = None


class RecoverySpec(Section):
    """The limits and timeouts of recovery from faults."""

    max_restarts: Whole = Field(default=3, ge=0)
    heartbeat_timeout: Annotated[Seconds, AfterValidator(_check_heartbeat)] = 3.0
    join_timeout: Seconds = 900.0
    rejoin_timeout: Seconds = 900.0
    stop_timeout: Seconds | None = None
    orphan_timeout: Seconds = 3600.0


class RetrainSpec(Section):
    """The data that triggers retraining, and the metric that decides whether to promote a model."""

    data: Location
    metric: Text
    mode: Literal["min", "max"] = "min"
    min_improvement: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    warm_start: bool = False
    registry: Location | None = None


class JobSpec(Section):
    """A training job: what to run, on which nodes, and how to keep it healthy."""

    name: Annotated[str, AfterValidator(check_name)]
    command: Annotated[
        list[Text],
        BeforeValidator(split_command),
        Field(min_length=1),
        AfterValidator(_refuse_launcher),
    ]
    recipe: RecipeSpec | None = None
    workdir: LocalPath = "."
    env: dict[Annotated[Variable, AfterValidator(_refuse_rank_variables)], Text] = {}
    secrets: list[Variable] = []
    setup: Text | None = None
    python: Text = "python3"
    nodes: Whole = Field(default=1, ge=1)
    procs_per_node: Annotated[int | Literal["auto"], PlainValidator(_parse_procs)] = "auto"
    spares: Whole = Field(default=0, ge=0)
    protect_frameworks: bool = True
    provider: ProviderSpec = LocalSpec()
    elastic: ElasticSpec | None = None
    checkpoints: CheckpointSpec = CheckpointSpec()
    recovery: RecoverySpec = RecoverySpec()
    health: HealthSpec = HealthSpec()
    metrics: MetricsSpec = MetricsSpec()
    node_hour_price: Price | None = None
    retrain: RetrainSpec | None = None
    team: Annotated[str, AfterValidator(check_name)] | None = None
    priority: Priority | None = None
    pooled: bool = False  # runs on a shared cluster, with its provider. No file can set this
    _env_secrets: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def env_secrets(self) -> dict[str, str]:
        """The secret values that the file had under `env`. No dump of the spec includes them."""
        return self._env_secrets

    def with_env_secrets(self, values: Mapping[str, str]) -> Self:
        """Return a copy in which these variables have moved from `env` to `secrets`."""
        env = {name: value for name, value in self.env.items() if name not in values}
        names = list(dict.fromkeys([*self.secrets, *values]))
        spec = self.model_copy(update={"env": env, "secrets": names} if values else {})
        spec._env_secrets = dict(values)
        return spec

    @property
    def aws(self) -> AwsSpec | None:
        """The provider, if the nodes are AWS machines, which share no disk with the controller."""
        return self.provider if isinstance(self.provider, AwsSpec) else None

    @property
    def remote(self) -> RemoteSpec | None:
        """The provider, if the controller asks it for other machines, and must give them back."""
        return self.provider if isinstance(self.provider, RemoteSpec) and not self.pooled else None

    @property
    def own_machines(self) -> bool:
        """Whether each node is a machine or a pod, and not just a process group on this one."""
        if isinstance(self.provider, LaunchSpec):
            return not self.provider.one_machine
        return isinstance(self.provider, RemoteSpec)

    @model_validator(mode="before")
    @classmethod
    def _default_command_for_recipe(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("recipe") is None:
            return fields
        if "command" in fields:
            raise ValueError("command: a job with a `recipe` runs no script. Keep one of the two")
        return {**fields, "command": ["-m", RECIPE_MODULE]}

    @model_validator(mode="after")
    def _complete_command(self) -> Self:
        if self.recipe:
            self.__dict__.update(command=recipe_command(self.recipe))
        return self

    @model_serializer(mode="wrap")
    def _omit_internal_fields(self, serialize: SerializerFunctionWrapHandler) -> Any:
        fields = serialize(self)
        fields.pop("command" if self.recipe else "recipe", None)
        if not self.pooled:
            fields.pop("pooled", None)
        return fields

    @model_validator(mode="after")
    def _complete_elastic(self) -> Self:
        if self.elastic:
            nodes = self.nodes if "nodes" in self.model_fields_set else None
            elastic = self.elastic.completed(nodes)
            # Each takes its default from the other, so neither's own validator can fill it in.
            self.__dict__.update(elastic=elastic, nodes=nodes or elastic.allowed[0])
        return self

    @model_validator(mode="after")
    def _check_bucket(self) -> Self:
        aws = self.aws
        if aws and not (aws.bucket or aws.stack or is_s3(self.checkpoints.path)):
            raise ValueError(
                "provider: needs a `bucket` through which the nodes get the code. Name one, or a "
                "`stack`, or keep `checkpoints.path` in S3"
            )
        return self
