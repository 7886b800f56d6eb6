"""A controller that gets two nodes, starts a third without recording it, and leaves them all."""

import os
import sys
import time
from pathlib import Path

from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.infra.controller import nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import open_job

job = Controller(open_job(JobSpec.model_validate_json(Path(sys.argv[1]).read_bytes())))
nodes.acquire(job)
job.record(ev.NodeRequested(node="node-3", reason="a test"))
while any(
    isinstance(one, ev.NodeDelayed) for one in [*job.provider.acquire(["node-3"], job.endpoint)]
):
    time.sleep(job.provider.poll_seconds)
job.close(release=False)
os._exit(0)
