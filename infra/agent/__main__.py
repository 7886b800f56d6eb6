"""Runs the agent of a node that has a whole machine.

Its argument is a descriptor of its settings.
"""

import os
import sys

from regrow.core.config.spec import JobSpec
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.workers import preload
from regrow.infra.system import imports

with imports.gc_frozen():
    from regrow.infra.agent.main import run_agent

with os.fdopen(int(sys.argv[1]), "rb") as settings_file:
    settings_file.seek(0)
    settings = AgentSettings.model_validate_json(settings_file.readline())
    spec = JobSpec.model_validate_json(settings_file.readline())
run_agent(settings, spec, preload.preload(spec))
