"""The `regrow` command, with each local node in a network namespace. See `namespaces`.

Its first argument is a JSON object that says where each node lives. It is told of no cut.
"""

import json
import os
import sys
from pathlib import Path

from regrow.cli.main import main
from regrow.infra.providers import fork_client
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.local import provider

sys.path.append(str(Path(__file__).resolve().parents[1]))
from namespaces import CONTROLLER, INTERFACE, enter

AS_FORK_SERVER = "--as-fork-server"
PLAN = json.loads(sys.argv.pop(1))


class NamespacedProvider(provider.LocalProvider):
    controller_host = PLAN["addresses"][CONTROLLER]

    def end_workers(self, node):
        if PLAN["release_kills"]:
            super().end_workers(node)

    def release(self, nodes):
        if PLAN["release_kills"]:
            super().release(nodes)
            return
        with self._lock:  # `close` still finds them, by their pid files
            for node in nodes:
                self._slots.pop(node, None)

    def _fork_agent(self, node, controller, slot):
        if node not in PLAN["namespaces"]:
            raise ProviderError("has no namespace: give the Network more nodes")
        return super()._fork_agent(node, controller, slot)


def run_fork_server():
    from regrow.infra.agent.main import run_agent  # torch, which the commands do without
    from regrow.infra.providers import fork_server

    def run_agent_in_its_namespace(settings, spec, script):
        enter(PLAN["namespaces"][settings.node])  # just forked, so this is its only thread
        os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, NCCL_SOCKET_IFNAME=INTERFACE)
        host = PLAN["addresses"][settings.node]
        run_agent(settings.model_copy(update={"host": host}), spec, script)

    fork_server.run_agent = run_agent_in_its_namespace
    fork_server.main()


if sys.argv[1:2] == [AS_FORK_SERVER]:
    del sys.argv[1]
    run_fork_server()
else:
    fork_client._PROGRAM = [sys.executable, "-P", "-u", __file__, json.dumps(PLAN), AS_FORK_SERVER]
    provider.LocalProvider = NamespacedProvider
    main()
