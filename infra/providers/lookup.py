"""From a job to its provider. AWS's modules are loaded only for the jobs that use them."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import ValidationError

from regrow.core.spec import JobSpec
from regrow.infra.home import JobFolder
from regrow.infra.providers import local
from regrow.infra.providers.base import Provider

if TYPE_CHECKING:
    from regrow.infra.providers.cloud import CloudProvider


def open_provider(spec: JobSpec, folder: JobFolder, environment: Mapping[str, str]) -> Provider:
    return cloud(spec) if spec.aws else local.LocalProvider(spec, folder, environment)


def cloud(spec: JobSpec) -> "CloudProvider":
    from regrow.infra.providers.ec2 import Ec2Provider
    from regrow.infra.providers.hyperpod import HyperPodProvider

    kind = Ec2Provider if spec.provider.kind == "ec2" else HyperPodProvider
    return kind(spec, JobFolder(spec.name))


def completed(spec: JobSpec) -> JobSpec:
    if not spec.aws:
        return spec
    from regrow.infra.aws import preflight

    return preflight.complete(spec)


def checked(spec: JobSpec) -> JobSpec:
    if not spec.aws:
        return spec
    from regrow.infra.aws import preflight

    return preflight.check(spec, cloud(spec))


def end_orphans(folder: JobFolder, *, save: bool = True, then: JobSpec | None = None) -> int:
    """End the nodes that a killed controller left behind, and return how many there were.

    `then` is a run that is about to start. Its nodes are looked for even if none is known.
    """
    count, left = local.end_orphans(folder, save=save), unreleased(folder)
    if left and not (then and _holder(then) == _holder(left)):
        count += cloud(left).end_strays(save=save, for_good=True)
    if then and then.aws:
        count += cloud(then).end_strays(save=save, for_good=False)
    return count


def _holder(spec: JobSpec) -> list[object]:
    """What decides which machines a job finds as its own."""
    keys = ("kind", "region", "profile", "bucket", "cluster", "cluster_config")
    own = {key: getattr(spec.provider, key, None) for key in keys}
    # Each copy of a job that is sent has its files in another folder.
    return [*(own | {"cluster_config": bool(own["cluster_config"])}).values()]


def unreleased(folder: JobFolder) -> JobSpec | None:
    """The run that may still hold something in AWS."""
    with contextlib.suppress(OSError, ValidationError):
        return JobSpec.model_validate_json(folder.unreleased.read_bytes())
    return None
