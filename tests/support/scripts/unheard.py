"""The trainer, with rank 0's agent frozen from step 3, so that its reports die with the node."""

import os
import signal
import sys
from pathlib import Path

import trainer

maybe_fail = trainer.maybe_fail


def freeze_agent_or_fail(options, rank, step, point):
    if (rank, step, point) == (0, 3, "start"):
        Path(options.out, "agent-frozen").touch()
        os.kill(os.getpgid(0), signal.SIGSTOP)
    maybe_fail(options, rank, step, point)


trainer.maybe_fail = freeze_agent_or_fail
trainer.main(sys.argv[1])
