"""What a pod reads from the job's Secret, beside the token."""

from regrow.core.common.model import Model
from regrow.core.config.spec import JobSpec


class PodNodeConfig(Model):
    """The job and its controller's address, which are the same for all pods of a run."""

    url: str
    certificate: str
    epoch: int
    spec: JobSpec
    output_store: str | None = None  # in S3
