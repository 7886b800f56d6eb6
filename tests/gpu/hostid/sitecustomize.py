"""Gives each Python process, forks included, an NCCL_HOSTID of its own.

NCCL refuses two ranks on one GPU only if it takes them for one host.
"""

import os


def _name_host():
    os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}-{os.urandom(4).hex()}"


_name_host()
os.register_at_fork(after_in_child=_name_host)
