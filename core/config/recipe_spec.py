"""The `recipe` section of a job file, and the decisions that follow from it."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from regrow.core.common.fields import ONE_OR_MORE, LocalPath, Location, Section, Text, is_s3
from regrow.core.common.units import Whole, steps_in

# What the extra `recipes` installs.
RECIPE_LIBRARIES = {"accelerate": "1", "peft": "0.17", "transformers": "5"}
BYTE_TOKENIZER = "bytes"

_DEFAULT_HELD_OUT = "2%"
_MAX_HELD_OUT = 1000
_EVALUATIONS = 10
# The rest of a device's memory is left to activations.
_SHARE_FOR_STATE = 0.6
# In bytes for each trained parameter: the gradient with AdamW's two moments, and one more copy.
_TRAINING_BYTES, _COPY_BYTES = 12, 4
_COPIES_FOR_EXACT_SUMS = 6
_NUMBER = r"[-+]?(\d++\.?\d*+|\.\d+)([eE][-+]?\d+)?"
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


def _typed(value: Any) -> Any:
    """Guess the types of a model config's values, as a job file's scalars are all text."""
    if isinstance(value, dict):
        return {key: _typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_typed(one) for one in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?\d{1,99}(_\d{1,9}){0,9}", value):
        return int(value)
    return float(value) if re.fullmatch(_NUMBER, value) else _WORDS.get(value.lower(), value)


def _percent(value: object) -> float | None:
    match = re.fullmatch(rf"({_NUMBER})\s*%", str(value).strip())
    return float(match[1]) if match else None


def _parse_warmup(value: object) -> int | str:
    if (steps := steps_in(value, bare=True)) is not None:
        return steps
    if (percent := _percent(value)) is not None and 0 <= percent <= 100:
        return f"{percent:g}%"
    raise ValueError("must be a number of steps, or a share of them with its sign: 100, 3%")


def _parse_held_out(value: object) -> str:
    percent = 0 if str(value) == "0" else _percent(value)
    if percent is not None and 0 <= percent <= 50:
        return f"{percent:g}%"
    raise ValueError("must be a share of the data from 0% to 50%, with its sign: 2%")


def _parse_eval_every(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    if steps := steps_in(value, bare=True):
        return steps
    raise ValueError("must be `auto` or a number of steps: `500 steps`")


def _listed(value: object) -> object:
    """Wrap one path in a list. It is not split, as a path may hold spaces and commas."""
    return [value] if isinstance(value, str) else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _built_in_any_case(name: str) -> str:
    return BYTE_TOKENIZER if name.lower() == BYTE_TOKENIZER else name


def _refuse_mapping(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("must be a name or a path. An architecture's keys go under `config`")
    return value


def _expand_lora_shorthand(value: object) -> object:
    word = str(value).lower()
    return {} if word in ("true", "yes") else None if word in ("false", "no") else value


def _check_betas(betas: list[float]) -> list[float]:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError("must be two numbers from 0 to below 1: [0.9, 0.95]")
    return betas


Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Locations = Annotated[list[Annotated[Location, Field(min_length=1)]], BeforeValidator(_listed)]
_ANY_CASE = BeforeValidator(_lower)


class ShardingLayout(NamedTuple):
    """How a recipe distributes its model over the ranks."""

    strategy: Literal["plain", "ddp", "fsdp", "hsdp"]
    shards: int = 1  # the ranks that hold one replica between them

    @property
    def is_sharded(self) -> bool:
        return self.strategy in ("fsdp", "hsdp")


class LoraSpec(Section):
    """The settings of LoRA fine-tuning."""

    rank: Count = 16
    alpha: Annotated[Amount, Field(gt=0)] = 32.0
    dropout: Annotated[Amount, Field(lt=1)] = 0.0
    targets: Annotated[list[Text], ONE_OR_MORE, Field(min_length=1)] = ["all-linear"]
    merge: bool = True


class RecipeSpec(Section):
    """A language model to train or fine-tune without a script: its weights, data and schedule."""

    model: Annotated[LocalPath | None, BeforeValidator(_refuse_mapping)] = None
    revision: Text | None = None
    config: Annotated[dict[str, Any], AfterValidator(_typed)] = {}
    from_scratch: bool = False
    tokenizer: Annotated[LocalPath, AfterValidator(_built_in_any_case)] | None = None
    chat_template: LocalPath | None = None
    lora: Annotated[LoraSpec | None, BeforeValidator(_expand_lora_shorthand)] = None

    data: Annotated[Locations, Field(min_length=1)]
    eval_data: Locations = []
    held_out: Annotated[str, PlainValidator(_parse_held_out)] = _DEFAULT_HELD_OUT
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    context: Count | None = None
    num_workers: Whole = Field(default=0, ge=0)

    steps: Count | None = None
    epochs: Count | None = None
    global_batch: Count = 32
    micro_batch: Count = 4
    seed: Whole = Field(default=0, ge=0, lt=2**63)
    eval_every: Annotated[int | Literal["auto"], PlainValidator(_parse_eval_every)] = "auto"

    lr: Annotated[Amount, Field(gt=0)] = 2e-5
    warmup: Annotated[int | str, PlainValidator(_parse_warmup)] = "3%"
    decay: Annotated[Literal["cosine", "linear", "none"], _ANY_CASE] = "cosine"
    min_lr: Amount = 0.0
    weight_decay: Amount = 0.01
    betas: Annotated[list[float], ONE_OR_MORE, AfterValidator(_check_betas)] = [0.9, 0.95]
    clip: Amount = 1.0

    strategy: Annotated[Literal["auto", "plain", "ddp", "fsdp", "hsdp"], _ANY_CASE] = "auto"
    shard_size: Count | None = None
    precision: Annotated[Literal["auto", "fp32", "bf16"], _ANY_CASE] = "auto"
    activation_checkpointing: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        """Fill in the defaults that depend on other keys, and refuse conflicting keys."""
        has_no_weights = self.model is None or self.model.endswith(".json")
        from_scratch = self.from_scratch or has_no_weights
        lr = 2e-4 if self.lora else 3e-4 if from_scratch else self.lr
        self.__dict__.update(
            from_scratch=from_scratch,
            lr=self.lr if "lr" in self.model_fields_set else lr,
            epochs=self.epochs or (None if self.steps else 1),
        )
        if problem := next(self._conflicts(), None):
            raise ValueError(f"has {problem}")
        return self

    def _conflicts(self) -> Iterator[str]:
        if self.model is None and "model_type" not in self.config:
            yield "no model. Add `model: NAME_OR_FOLDER`, or `config: {model_type: llama, ...}`"
        if self.lora and self.from_scratch:
            yield "`lora`, but no weights to adapt. Name a trained `model`, or remove `lora`"
        if self.min_lr > self.lr:
            yield f"min_lr {self.min_lr} above lr {self.lr}. Lower it"
        if self.shard_size and self.strategy != "hsdp":
            yield f"`shard_size`, which strategy {self.strategy} has no use for. Choose hsdp"
        if self.eval_data and self.held_out not in ("0%", _DEFAULT_HELD_OUT):
            yield "both `eval_data` and `held_out`. Keep one"

    def to_json(self) -> str:
        """Serialise without defaults, so that a key added in a later release is no change."""
        fields = self.model_dump(mode="json", exclude_defaults=True) | {"lr": self.lr}
        return json.dumps(fields, sort_keys=True)

    def paths(self) -> Iterator[tuple[str, str]]:
        """Yield each key and value that may be a local path. A model may also be a hub name."""
        for key in ("model", "tokenizer", "chat_template", "data", "eval_data"):
            value = getattr(self, key)
            for one in value if isinstance(value, list) else [value]:
                if one and not is_s3(one) and (key, one) != ("tokenizer", BYTE_TOKENIZER):
                    yield key, one

    @property
    def evaluates_on_a_split(self) -> bool:
        """Whether to use the data's own evaluation split. A stated `held_out` overrides that."""
        return self.held_out == _DEFAULT_HELD_OUT

    def held_out_of(self, samples: int) -> int:
        """Return how many samples to hold out. At least one is left to train on."""
        wanted = math.ceil(samples * (_percent(self.held_out) or 0) / 100)
        return min(wanted, _MAX_HELD_OUT, samples - 1)

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the number of steps to train: the lower of `steps` and `epochs`."""
        return min(filter(None, [self.steps, (self.epochs or 0) * steps_per_epoch]))

    def evaluates_after(self, step: int, total: int) -> bool:
        """Return whether an evaluation follows this step."""
        every = math.ceil(total / _EVALUATIONS) if self.eval_every == "auto" else self.eval_every
        return step % every == 0

    def lr_at(self, step: int, total: int) -> float:
        """Return a step's learning rate. Steps count from 1, and `min_lr` is for `total + 1`."""
        warmup = self.warmup
        if isinstance(warmup, str):
            warmup = math.ceil(total * (_percent(warmup) or 0) / 100)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - warmup - 1) / (total - warmup)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}
        return self.min_lr + (self.lr - self.min_lr) * left[self.decay]

    def layout(
        self, *, weight_bytes: int, trained: int, memory: int, world_size: int, node_size: int
    ) -> ShardingLayout:
        """Choose the layout. `auto` takes the easiest to recover that fits in a rank's `memory`."""
        state, room = weight_bytes + trained * _TRAINING_BYTES, memory * _SHARE_FOR_STATE
        if self.strategy == "hsdp":
            return ShardingLayout(
                "hsdp", _divisor(world_size, self.shard_size or max(node_size, 2))
            )
        if self.strategy != "auto":
            return ShardingLayout(self.strategy, world_size if self.strategy == "fsdp" else 1)
        if state + trained * _COPY_BYTES * _COPIES_FOR_EXACT_SUMS <= room:
            return ShardingLayout("plain")
        if state + trained * _COPY_BYTES <= room:
            return ShardingLayout("ddp")
        shards = _divisor(world_size, max(math.ceil(state / room), node_size, 2))
        return ShardingLayout("hsdp" if shards < world_size else "fsdp", shards)


def _divisor(number: int, least: int) -> int:
    """Return the first divisor from `least` up, so that a replica still fits after a resize."""
    return next((one for one in range(least, number) if number % one == 0), number)


def requirements(names: list[str]) -> str:
    """Return the libraries as quoted arguments for `pip install`."""
    return " ".join(f"'{name}>={RECIPE_LIBRARIES[name]}'" for name in names)


def must_be_a_path(key: str, value: str) -> bool:
    """Return whether a value can only be a path, and not a model's name on the hub."""
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", value) and not value.endswith(".json")
    return key not in ("model", "tokenizer") or not is_name


def differences(before: RecipeSpec, now: RecipeSpec) -> list[str]:
    """Describe each key that differs between two recipes."""
    old, new = _flat(before.model_dump(mode="json")), _flat(now.model_dump(mode="json"))
    return [
        f"{key} was {json.dumps(old.get(key))} and is now {json.dumps(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        inner = _flat(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
    return flat
