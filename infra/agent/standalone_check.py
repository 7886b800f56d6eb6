"""Runs a node's health check with no job, for `regrow check`. Two local processes are the pair."""

import asyncio
import logging
import os
import socket
import tempfile

from regrow.core.config.check_spec import CheckSpec
from regrow.core.health import admission
from regrow.core.protocol import messages as msg
from regrow.infra.agent.health.probe_runner import ProbeRunner
from regrow.infra.agent.rendezvous import RendezvousStores
from regrow.infra.agent.workers.child_main import run_child
from regrow.infra.agent.workers.fork_server import ForkServer
from regrow.infra.system import forking

_LOG = logging.getLogger(__name__)


def check_machine(spec: CheckSpec, secrets: dict[str, str]) -> msg.ProbeResults:
    """Probe this machine. The caller must have started no thread and done no torch computation."""
    ours, theirs = forking.channel()
    if (server := os.fork()) == 0:
        try:
            ours.close()
            os.setsid()  # it must outlive a Ctrl-C, to end the probes
            run_child(forking.serve(theirs, outlive_client=False), [])
        except Exception:  # noqa: BLE001 - `ProbeRunner` reports it as a doubtful probe
            _LOG.exception("A probe has failed")
        finally:
            os._exit(1)
    theirs.close()
    try:
        with tempfile.TemporaryDirectory(prefix="regrow-check-") as scratch:
            return asyncio.run(_check(ours, spec, secrets, scratch))
    finally:
        ours.close()
        os.waitpid(server, 0)


async def _check(
    channel: socket.socket, spec: CheckSpec, secrets: dict[str, str], scratch: str
) -> msg.ProbeResults:
    fork_server = ForkServer(channel, on_lost=asyncio.get_running_loop().stop)
    probe_runner = ProbeRunner(fork_server, spec, socket.gethostname(), scratch, dedicated=True)
    probe_runner.secrets = secrets
    stores = RendezvousStores("127.0.0.1")
    for attempt in range(admission.CHECK_ATTEMPTS):
        address = stores.open(f"check {attempt}")
        command = msg.Check(store=address, ranks=[0, 1], self_test=True, again=attempt > 0)
        found = await probe_runner.check(command)
        # On GPUs the floor is meant for NCCL between two machines.
        probes = admission.with_floor(found.probes, spec, over_nccl=found.gpus > 0)
        failed = [probe for probe in probes if probe.result == "failed"]
        if not failed or not all(map(admission.must_repeat, failed)):
            break
    return found.model_copy(update={"probes": probes})
