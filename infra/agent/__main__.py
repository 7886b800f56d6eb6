"""Runs the agent of a node that has a whole machine.

Its argument is a descriptor of its settings.
"""

import os
import sys

from regrow.core.spec import JobSpec
from regrow.infra.agent import preload
from regrow.infra.agent.main import run_agent
from regrow.infra.agent.settings import Settings

with os.fdopen(int(sys.argv[1]), "rb") as settings_file:
    settings_file.seek(0)
    settings = Settings.model_validate_json(settings_file.readline())
    spec = JobSpec.model_validate_json(settings_file.readline())
run_agent(settings, spec, preload.preload(spec))
