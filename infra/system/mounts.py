"""Tells what kind of file system a folder is on."""

from pathlib import Path

import psutil

_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "fuse")
_LOCAL_AFTER_ALL = ("fuseblk", "fuse.fuse-overlayfs")
_LOCAL_LOCKS = ("nolock", "local_lock=all", "local_lock=flock", "localflock")


def _mount_of(path: Path) -> tuple[str, list[str]]:
    """Return the mount's type and options. Of two mounts at one path, the later counts."""
    above = [one for one in psutil.disk_partitions(all=True) if path.is_relative_to(one.mountpoint)]
    mount = max(reversed(above), key=lambda one: len(one.mountpoint), default=None)
    return (mount.fstype, mount.opts.split(",")) if mount else ("", [])


def is_shared(path: Path) -> bool:
    """Whether the path is on a network file system."""
    kind, _ = _mount_of(path)
    return kind.startswith(_SHARED) and kind not in _LOCAL_AFTER_ALL


def local_locks(path: Path) -> str | None:
    """Return the mount option, if any, that hides a file lock from other machines."""
    return next((option for option in _mount_of(path)[1] if option in _LOCAL_LOCKS), None)
