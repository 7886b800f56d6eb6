"""The steps of one retraining: decides whether it is due, opens its jobs and promotes its model."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from regrow.core.checkpoint import layout, registry
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.metrics_spec import MetricsSpec
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import RetrainingOptions
from regrow.infra.jobs import run_requests, specs, stopping, takeover
from regrow.infra.jobs.opening import OpenedJob, open_job
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError
from regrow.infra.retraining.fingerprint import code_fingerprint, fingerprint
from regrow.infra.retraining.registry import ModelRegistry
from regrow.infra.state.default_store import with_default_store, without_default_store
from regrow.infra.state.home import JobFolder
from regrow.infra.state.inputs import changed_code, changed_data

_SCORING = "-score"


class CandidateModel(NamedTuple):
    """A model to score: where its weights are, and the step that it was trained to."""

    location: str
    step: int
    ended_early: bool


def require_section(spec: JobSpec) -> None:
    """Refuse a job that has no `retrain` section."""
    if spec.retrain is None:
        raise BadInput(
            f"The job {spec.name} has no `retrain` section. Add one, such as "
            "`retrain: {data: s3://bucket/data, metric: val_loss}`."
        )


class Retrainer:
    """One attempt to retrain a job's model, recorded in the registry so that it can resume."""

    def __init__(self, spec: JobSpec, *, force: bool, begun: Collection[str] = ()) -> None:
        """`begun` names the jobs that this run had begun when its controller died."""
        require_section(spec)
        assert spec.retrain
        self.policy = spec.retrain
        self.registry = ModelRegistry(lookup.with_defaults(spec))
        self.current: registry.ModelVersion | None = None
        self.attempt: registry.RetrainAttempt
        self.resuming = False
        self._spec = without_default_store(spec)
        self._force = force
        self._begun = begun
        self._token = uuid.uuid4().hex[:4]
        if spec.provider.traits.code == "uploaded" and not (
            is_s3(self.registry.location) or _has_shared_disk(spec)
        ):
            raise BadInput(
                f"retrain.registry: the nodes cannot read {self.registry.location}. Keep it in S3, "
                "or with `checkpoints.path` on a filesystem that they share."
            )

    def fingerprint(self) -> str:
        """Return the checksum of the data as it is now."""
        return fingerprint(self.policy.data, self._spec)

    def begin(self) -> str | None:
        """Record a new or resumed attempt, or return the reason why there is nothing to do."""
        spec = self._spec
        specs.check_secrets(spec)
        unfinished = self.unfinished_jobs()
        inputs = registry.RetrainInputs(
            data=self.policy.data,
            fingerprint=self.fingerprint(),
            command=spec.command,
            env_sha256=registry.digest_of(spec.env),
            code_sha256=code_fingerprint(spec),
        )
        self.current, last = self.registry.current(), self.registry.last_attempt()
        if last and not last.outcome and self.current and self.current.job == last.job:
            self.attempt = last  # a crash came between the promotion and its record
            last = self.note(outcome="promoted", reason=f"as version {self.current.number}")
        if last and not last.outcome and any(job.name in self._begun for job in unfinished):
            inputs = last.inputs  # data that has changed since is scored again
        anew = self._force or bool(last and last.outcome and self._has_other_changes(last.job))
        reason = None if anew else registry.skip_reason(inputs, self.current, last)
        if not reason:
            self.attempt = registry.next_attempt(
                spec.name, self._token, self.policy, inputs, self.current, last, anew=self._force
            )
            self.resuming = self.attempt is last
        self._end_unless_resumed(unfinished)
        if not reason:
            self.note()
            *old, newest = self.attempt.earlier_jobs or [""]
            if old:
                self.note(earlier_jobs=[*(job for job in old if not self._clear(job)), newest])
        return reason

    def _has_other_changes(self, job: str) -> bool:
        """Look for changes to modules and settings that only running the script has revealed."""
        with contextlib.suppress(BadInput):  # its journal may be damaged
            if ended := run_requests.job_state(job).ended:
                spec, folder = self._spec, JobFolder(job)
                changed = changed_code(spec, folder) + changed_data(spec, folder, ended.time)
                paths = (Path(spec.workdir, name) for name in changed)
                return any(not path.is_relative_to(self.policy.data) for path in paths)
        return False

    def _clear(self, job: str) -> bool:
        """Delete a job's checkpoints and unpromoted model.

        Return False if that must be tried again.
        """
        try:
            for name in (job, f"{job}{_SCORING}"):
                if (folder := JobFolder(name)).running:
                    return False
                _delete_checkpoints(self._job_named(name))
                for path in (folder.checkpoints, folder.output / registry.EXPORT):
                    shutil.rmtree(path, ignore_errors=True)
                folder.code.unlink(missing_ok=True)
        except (BadInput, OSError):
            return False
        return True

    def _end_unless_resumed(self, jobs: list[JobSpec]) -> None:
        """End these jobs' nodes. Scoring is never taken over, since it may be of either model."""
        for job in jobs:
            try:
                if not (self.is_training and job.name == self.attempt.job):
                    stopping.end_all_nodes(job, force=False)
            except ProviderError as error:
                raise BadInput(f"The unfinished {job.name} could not be ended: {error}.") from None

    @property
    def is_training(self) -> bool:
        """Whether the attempt's nodes have outlived their controller."""
        return self.resuming and takeover.has_nodes(JobFolder(self.attempt.job))

    def unfinished_jobs(self) -> list[JobSpec]:
        """Return the training and scoring jobs of the last attempt, if it has no outcome."""
        last = self.registry.last_attempt()
        names = [last.job, f"{last.job}{_SCORING}"] if last and not last.outcome else []
        return [self._job_named(name) for name in names]

    def note(self, **changes: Any) -> registry.RetrainAttempt:
        """Change fields of the attempt, and store it in the registry."""
        self.attempt = self.attempt.model_copy(update=changes)
        self.registry.record(self.attempt)
        return self.attempt

    @property
    def current_model(self) -> CandidateModel | None:
        """The registry's current model, which the new one must beat."""
        if not (old := self.current):
            return None
        return CandidateModel(self.registry.location_of(old.number), old.step, old.ended_early)

    def open_training(self) -> OpenedJob:
        """Open the job that trains the new model."""
        start = (
            self.current_model.location if self.current_model and self.attempt.warm_start else None
        )
        return self._open(self.attempt.job, RetrainingOptions(init_from=start, export=True))

    def open_scoring(self, model: CandidateModel) -> OpenedJob:
        """Open a job that only evaluates a model."""
        last = model.step if model.ended_early else None
        task = RetrainingOptions(init_from=model.location, score_only=True, last_step=last)
        return self._open(f"{self.attempt.job}{_SCORING}", task)

    def promote(
        self, files: Path, model: CandidateModel, value: float, beaten: float | None
    ) -> int:
        """Store the new model as the current version, and return its number."""
        attempt = self.attempt
        version = registry.ModelVersion(
            number=self.registry.number_for(attempt.job),
            time=time.time(),
            job=attempt.job,
            step=model.step,
            ended_early=model.ended_early,
            inputs=attempt.inputs,
            metric=self.policy.metric,
            value=value,
            started_from=attempt.current if attempt.warm_start else None,
            replaced=attempt.current,
            replaced_value=beaten,
        )
        self.registry.promote(files, version)
        shutil.rmtree(files, ignore_errors=True)
        return version.number

    def _open(self, name: str, task: RetrainingOptions) -> OpenedJob:
        spec = self._job_named(name)
        if task.score_only:
            spec = spec.model_copy(update={"spares": 0, "elastic": None, "metrics": MetricsSpec()})
        task = task.model_copy(update={"data_path": specs.data_path(spec)})
        takeover_mode: takeover.TakeoverMode = "restart" if name in self._begun else "same job"
        return open_job(spec, resume=True, retraining=task, takeover_mode=takeover_mode)

    def _job_named(self, name: str) -> JobSpec:
        path = self._spec.checkpoints.path
        store = self._spec.checkpoints.model_copy(update={"path": path and f"{path}/{name}"})
        spec = self._spec.model_copy(update={"name": name, "checkpoints": store})
        return with_default_store(spec)


def _delete_checkpoints(spec: JobSpec) -> None:
    location = str(spec.checkpoints.path)
    if is_s3(location):
        from regrow.infra.storage.s3 import S3ObjectStore
        from regrow.infra.system.aws_account import AwsAccount

        prefix = S3ObjectStore(AwsAccount(spec), location)
        with prefix.as_bad_input("checkpoints.path"):
            prefix.delete(prefix.entries())
        return
    # On a pod's volume, the script's own output is in this folder too.
    for path in [*Path(location).glob("step-*"), *Path(location).glob(layout.ARCHIVE)]:
        shutil.rmtree(path)


def _has_shared_disk(spec: JobSpec) -> bool:
    return spec.checkpoints.path is not None and not is_s3(spec.checkpoints.path)
