"""Reports hardware signals from the kernel's log, from NVML, and from a failed worker's output."""

import asyncio
import logging
from importlib import import_module
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.config.health_spec import HealthSpec
from regrow.core.config.signal_table import SPECIFIC
from regrow.core.health import classify, gpus
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.health.kernel_log import KernelLog
from regrow.infra.agent.link.controller_client import ControllerClient

_KERNEL_SECONDS = 0.1
_NVML_SECONDS = 10.0
_PATTERN_SECONDS = 0.2
_LOG = logging.getLogger(__name__)


class HardwareMonitor:
    """Classifies a node's hardware errors, and reports each kind once in a generation."""

    def __init__(self, spec: HealthSpec, client: ControllerClient) -> None:
        self._table = classify.SignalClassifier(spec.signals, _PATTERN_SECONDS)
        self._client = client
        self._send = client.send
        self._generation = 0
        self._reported: set[tuple[str, str, str]] = set()
        self._persistent: dict[tuple[str, str], msg.NodeMessage] = {}

    def begin(self, generation: int) -> None:
        """Let every signal be reported again in a new generation."""
        if generation > self._generation:
            self._generation, self._reported = generation, set()

    def resend_persistent(self) -> None:
        """Send again the signals that only a reboot clears, as a new controller has missed them."""
        for message in self._persistent.values():
            self._send(message)

    async def follow_kernel(self, path: Path) -> None:
        """Report the signals in the kernel's log as they appear."""
        try:
            log = KernelLog(path)
        except OSError as error:
            advice = "Let the agent read it, or name another in health.kernel_log"
            notice = ev.Notice(reason=f"{path} is not followed: {error.strerror}. {advice}")
            self._persistent["kernel_log", ""] = notice
            return
        while True:
            await asyncio.sleep(_KERNEL_SECONDS)
            for signal in self._read(log.read()):
                self._report(signal)

    async def follow_gpus(self) -> None:
        """Poll NVML, in a thread, as a stuck driver blocks its callers."""
        nvml, watch = await asyncio.to_thread(import_module, lazy_modules.NVML), gpus.GpuTracker()
        if not await asyncio.to_thread(nvml.start):
            return
        while True:
            for signal in watch.note(await asyncio.to_thread(nvml.read)):
                self._report(self._table.adjust(signal))
            await asyncio.sleep(_NVML_SECONDS)

    def examine_failure(self, output: str) -> None:
        """Look for signals in a failed worker's output. A healthy worker may print anything."""
        signal = classify.strongest(self._read(output, of_a_worker=True))
        if signal.action in ("reboot", "replace"):
            self._report(signal._replace(sure=True), persistent=False)
        elif signal.action == "fail" and signal.sure:
            self._report(signal)

    def _read(self, text: str, *, of_a_worker: bool = False) -> list[classify.Signal]:
        # Redacted first, as a secret that is cut in two would no longer be found.
        while text:
            try:
                return self._table.read(self._client.redact(text), of_a_worker=of_a_worker)
            except BadInput as error:  # that pattern is now left out
                self._send(ev.Notice(reason=f"{error} It is off on this node"))
        return []

    def _report(self, signal: classify.Signal, *, persistent: bool = True) -> None:
        """Report once in each generation, as a broken GPU can print a line every millisecond."""
        key = (signal.cause, signal.device, signal.action)
        if signal.action == "ignore" or signal.weight < SPECIFIC or key in self._reported:
            return
        _LOG.info("Hardware signal %s on %r calls for: %s", *key)
        self._reported.add(key)
        seen = ev.SignalSeen(
            generation=self._generation,
            cause=signal.cause,
            action=signal.action,
            device=signal.device,
            evidence=classify.shown(signal),
            sure=signal.sure,
        )
        if persistent and signal.action in ("reboot", "replace"):
            self._persistent[signal.cause, signal.device] = seen
        self._send(seen)
