"""A model registry's records, and the decisions of a retraining."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from regrow.core.common.model import Model
from regrow.core.config.spec import RetrainSpec

REGISTRY_FORMAT = 1
LATEST = "latest"
LINEAGE = "version.json"
WEIGHTS = "model.safetensors"
STATE_WEIGHTS = "state.safetensors"
EXPORT = "regrow-model"  # in a job's output folder
_MAX_STEM_LENGTH = 44  # leaves room in a job's name for a number and a suffix


class RetrainInputs(Model):
    """The data, command, environment and code of a retraining.

    One with the same inputs is skipped.
    """

    data: str
    fingerprint: str
    command: list[str]
    env_sha256: str
    code_sha256: str | None = None  # the first release recorded none

    def same_as(self, other: "RetrainInputs") -> bool:
        """Whether nothing differs but the data's location."""
        # The data may have moved, as it does with each copy of a job that is sent.
        return self.model_copy(update={"data": other.data}) == other

    def continues(self, begun: "RetrainInputs") -> bool:
        """Whether an unfinished retraining that began with `begun` can be resumed with these."""
        code = self.code_sha256 if begun.code_sha256 else None
        return self.model_copy(update={"code_sha256": code}).same_as(begun)


class ModelVersion(Model):
    """A registered model's lineage and score. It is written after the version's weights."""

    format: int = REGISTRY_FORMAT
    number: int
    time: float
    job: str
    step: int
    ended_early: bool
    inputs: RetrainInputs
    metric: str
    value: float
    started_from: int | None  # the version whose weights it began with
    replaced: int | None
    replaced_value: float | None  # scored again, on this version's data
    sha256: dict[str, str] = {}


class LatestVersion(Model):
    """Points to the folder of the current version."""

    format: int = REGISTRY_FORMAT
    folder: str


class RetrainAttempt(Model):
    """One retraining. It has no outcome while it runs, or if it crashed or was stopped."""

    format: int = REGISTRY_FORMAT
    number: int
    job: str
    inputs: RetrainInputs
    current: int | None  # the version to beat
    warm_start: bool
    outcome: Literal["promoted", "rejected", "failed"] | None = None
    reason: str = ""
    earlier_jobs: list[str] = []  # those whose checkpoints are yet to be deleted, the oldest first


class PromotionDecision(NamedTuple):
    """Whether a candidate model is promoted, and why."""

    promote: bool
    reason: str


def digest_of(env: Mapping[str, str]) -> str:
    """Returns a checksum of environment variables."""
    return hashlib.sha256(json.dumps(sorted(env.items())).encode()).hexdigest()


def folder_name(version: int) -> str:
    """Returns the name of a version's folder in the registry."""
    return f"v{version:04d}"


def skip_reason(
    inputs: RetrainInputs, current: ModelVersion | None, last: RetrainAttempt | None
) -> str | None:
    """Returns why a retraining would be pointless, or None if it should run."""
    if last and last.outcome is None and inputs.continues(last.inputs):
        return None
    if current and current.inputs.same_as(inputs):
        return f"nothing has changed since version {current.number}"
    if last and last.outcome in ("promoted", "rejected") and last.inputs.same_as(inputs):
        return f"nothing has changed since {last.job}, whose model was {last.outcome}"
    return None


def next_attempt(
    name: str,
    token: str,
    policy: RetrainSpec,
    inputs: RetrainInputs,
    current: ModelVersion | None,
    last: RetrainAttempt | None,
    *,
    anew: bool,
) -> RetrainAttempt:
    """Returns the unfinished retraining if its inputs are unchanged, and otherwise a new one.

    `token` keeps a new job apart from one that an earlier registry gave the same number.
    """
    number = last.number + 1 if last else 1
    new = RetrainAttempt(
        number=number,
        job=f"{name[:_MAX_STEM_LENGTH]}-{number:04d}-{token}",
        inputs=inputs,
        current=current.number if current else None,
        warm_start=policy.warm_start and current is not None,
        # The first release promised to keep its checkpoints.
        earlier_jobs=[*last.earlier_jobs, last.job] if last and last.inputs.code_sha256 else [],
    )
    if anew or last is None or last.outcome or not inputs.continues(last.inputs):
        return new
    return last if (last.current, last.warm_start) == (new.current, new.warm_start) else new


def compare(policy: RetrainSpec, candidate: float, current: float | None) -> PromotionDecision:
    """Decides on a promotion. `current` is the current version's score on the same data."""
    reason = f"{policy.metric} is {candidate:.6g}"
    if not math.isfinite(candidate):
        return PromotionDecision(False, f"{reason}, which is not a finite number")
    if current is None:
        return PromotionDecision(True, f"{reason}, and there is no model yet")
    reason += f" against the current model's {current:.6g}"
    gain = current - candidate if policy.mode == "min" else candidate - current
    if not math.isfinite(current) or gain > policy.min_improvement:
        return PromotionDecision(True, reason)
    margin = f" by more than {policy.min_improvement:.6g}" if policy.min_improvement else ""
    return PromotionDecision(False, f"{reason}, so it is not better{margin}")
