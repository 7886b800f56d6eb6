"""The checkpoint folder that a job gets if its file names none."""

from regrow.core.config.spec import JobSpec
from regrow.infra.state.home import JobFolder


def with_default_store(spec: JobSpec) -> JobSpec:
    """Default to the job's own folder, unless the nodes share no disk with this machine."""
    if spec.checkpoints.path or spec.provider.traits.code == "uploaded":
        return spec
    return _with_path(spec, str(JobFolder(spec.name).checkpoints))


def without_default_store(spec: JobSpec) -> JobSpec:
    """Undo `with_default_store`, for a job that will run under another name or home."""
    is_default = spec.checkpoints.path == str(JobFolder(spec.name).checkpoints)
    return _with_path(spec, None) if is_default else spec


def _with_path(spec: JobSpec, path: str | None) -> JobSpec:
    checkpoints = spec.checkpoints.model_copy(update={"path": path})
    return spec.model_copy(update={"checkpoints": checkpoints})
