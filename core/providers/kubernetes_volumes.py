"""Decides where a job in pods keeps its checkpoints and output, and whether they outlive it."""

from pathlib import PurePosixPath
from typing import Literal

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.providers.kubernetes import Json, KubernetesSpec, agent_container
from regrow.core.config.spec import JobSpec

# `host` is durable if every machine has the same filesystem there, which no template says.
VolumeKind = Literal["s3", "shared", "host", "pod", "container"]
_SHARED = {"persistentVolumeClaim", "nfs", "csi"}


def _mounts(spec: JobSpec) -> dict[PurePosixPath, VolumeKind]:
    own = spec.provider
    assert isinstance(own, KubernetesSpec)
    assert own.template
    volumes = {one.get("name"): one for one in own.template["spec"].get("volumes") or []}
    return {
        PurePosixPath(mount.get("mountPath", "")): _kind(mount, volumes.get(mount.get("name"), {}))
        for mount in agent_container(own.template, own.container).get("volumeMounts") or []
    }


def _kind(mount: Json, volume: Json) -> VolumeKind:
    sources = [mount, *(one for one in volume.values() if isinstance(one, dict))]
    if mount.get("subPathExpr") or any(one.get("readOnly") for one in sources):
        return "pod"
    if _SHARED.intersection(volume):
        return "shared"
    return "host" if "hostPath" in volume else "pod"


def storage_of(spec: JobSpec) -> VolumeKind:
    """Return the kind of storage on which `checkpoints.path` lies."""
    if is_s3(spec.checkpoints.path):
        return "s3"
    path, mounts = PurePosixPath(spec.checkpoints.path or ""), _mounts(spec)
    return next((mounts[one] for one in [path, *path.parents] if one in mounts), "container")


def is_durable(spec: JobSpec) -> bool:
    """Whether the checkpoints outlive the pods."""
    return storage_of(spec) not in ("pod", "container")


def default_store(spec: JobSpec) -> str | None:
    """Return a checkpoint folder on the first volume that the pods share, if there is one."""
    shared = [path for path, kind in _mounts(spec).items() if kind == "shared"]
    return str(shared[0] / "regrow" / spec.name / "checkpoints") if shared else None


def output_location(spec: JobSpec, run_id: str) -> str:
    """Return `run.output_dir`, beside the checkpoints. `--fresh` gets a folder of its own."""
    return f"{spec.checkpoints.path}/output/{run_id}"


def submitted_output(spec: JobSpec, run_id: str) -> str | None:
    """Return the S3 output URL of a submitted job, whose pods were not made for it and lack it."""
    return output_location(spec, run_id) if spec.pooled and is_s3(spec.checkpoints.path) else None


def require_durable(spec: JobSpec) -> None:
    """Refuse a job whose checkpoints would end with its pods."""
    if not is_durable(spec):
        raise BadInput(
            f"checkpoints.path: {spec.checkpoints.path} is on no volume that the pods share and "
            "can write to, so the checkpoints and run.output_dir would end with the pods. Mount a "
            "ReadWriteMany PersistentVolumeClaim, NFS or CSI volume in the pod template, and leave "
            "checkpoints.path out or put it there. Or name s3://bucket/prefix."
        )


def explain_storage(spec: JobSpec, run_id: str) -> str:
    """Tell the user where the checkpoints and the output go."""
    path, storage = spec.checkpoints.path, storage_of(spec)
    places = f"checkpoints go to {path}, and run.output_dir is {output_location(spec, run_id)}"
    if storage == "host":
        return f"{places}. That is a hostPath: it lasts only if all machines share that filesystem"
    return places
