"""Gives each local node a disk of its own at one path, in a mount namespace. It needs root.

OWN_DISKS is a JSON object: `at` is the path, `in` holds the disks, and `names` may say which disk
a node has. With `size`, the disk is a small one in memory.
"""

import ctypes
import json
import os
import re
from pathlib import Path

_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)
_done = False


def _mount_if_agent():
    """An agent forks once before it does anything else, and its output is its node's log."""
    global _done
    found = re.search(r"(node-\d+)\.log$", str(Path("/proc/self/fd/1").readlink()))
    if _done or not found:
        return
    _done, plan = True, json.loads(os.environ["OWN_DISKS"])
    disk = Path(plan["in"], plan.get("names", {}).get(found[1], found[1]))
    disk.mkdir(parents=True, exist_ok=True)
    assert _libc.unshare(_CLONE_NEWNS) == 0
    assert _libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None) == 0
    if size := plan.get("size"):
        assert _libc.mount(b"tmpfs", plan["at"].encode(), b"tmpfs", 0, f"size={size}".encode()) == 0
    else:
        assert _libc.mount(bytes(disk), plan["at"].encode(), None, _MS_BIND, None) == 0


os.register_at_fork(before=_mount_if_agent)
