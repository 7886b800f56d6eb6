"""What an AWS machine reads from S3 to become one node of one run."""

from regrow.core.common.model import Model
from regrow.core.config.spec import JobSpec


class AwsNodeConfig(Model):
    """The build, the code and the controller of one node. It holds no secret."""

    # Read by the bootstrap, which on HyperPod may be from an earlier release.
    id: str
    python: str
    build: str
    requires: list[str]
    log: str
    at_work: str  # the key of an object that exists while the agent runs
    job: str
    module: str | None = None  # for the bootstrap to run. Earlier releases named none
    # Read by the build that `build` names.
    node: str
    bucket: str
    code: str
    torch: str  # for an image that has none, so that all nodes get the same
    token_parameter: str
    url: str
    certificate: str
    epoch: int
    spec: JobSpec
