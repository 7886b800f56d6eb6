"""The agent of a node that has a machine to itself. Its argument is a descriptor to read."""

import os
import sys

from regrow.core.spec import JobSpec
from regrow.infra.agent import preload
from regrow.infra.agent.main import run_agent
from regrow.infra.agent.settings import Settings

with os.fdopen(int(sys.argv[1]), "rb") as handover:
    handover.seek(0)
    settings = Settings.model_validate_json(handover.readline())
    spec = JobSpec.model_validate_json(handover.readline())
run_agent(settings, spec, preload.preload(spec))
