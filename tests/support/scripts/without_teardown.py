"""Runs a script, and exits without Python's teardown, in which gloo's threads sometimes abort."""

import atexit
import os
import runpy
import sys
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel

kept, initialize = [], DistributedDataParallel.__init__


def initialize_and_keep(self, *args, **kwargs):
    """Its process group's destructor can also deadlock, when a function's model is dropped."""
    initialize(self, *args, **kwargs)
    kept.append(self)


if __name__ == "__main__":
    DistributedDataParallel.__init__ = initialize_and_keep
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
