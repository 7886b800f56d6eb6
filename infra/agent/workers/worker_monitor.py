"""Follows the workers' watchdog reports, and sends the controller each rank's vitals."""

import asyncio
import contextlib
import itertools
import logging
import time
from pathlib import Path

from regrow.core.health import stacks
from regrow.core.protocol import messages as msg
from regrow.core.protocol.vitals import (
    WATCHDOG_SILENCE_SECONDS,
    RankVitals,
    StackSource,
    VitalsTracker,
    WatchdogReport,
)
from regrow.infra.agent.link.controller_client import ControllerClient
from regrow.infra.agent.workers import usage
from regrow.infra.agent.workers.fork_server import ChildProcess

_TICK_SECONDS = 0.25
_STALL_SECONDS = 0.5
_REPORT_TICKS = 4
_MEASURE_TICKS = 2
_MAX_FRAMES = 30
# A step of a large job often counts as a stall, and its controller could not take every tick.
_FEW_NODES = 64
_LOG = logging.getLogger(__name__)


class _WatchedWorker:
    def __init__(self, child: ChildProcess) -> None:
        self.child = child
        self.tracker = VitalsTracker(time.monotonic())
        self.stack_requested = 0.0


class WorkerMonitor:
    """Tracks each rank's progress. Of a stalled rank it also reads the CPU use, I/O and stack."""

    def __init__(self, client: ControllerClient) -> None:
        self.nodes = 1  # of the job
        self._client = client
        self._generation = 0
        self._workers: dict[int, _WatchedWorker] = {}

    def add_worker(self, generation: int, rank: int, child: ChildProcess) -> None:
        """Track a rank. A new generation drops those of the last."""
        if generation != self._generation:
            self._generation, self._workers = generation, {}
        self._workers[rank] = _WatchedWorker(child)

    def on_watchdog_report(
        self, rank: int | None, child: ChildProcess, watchdog: WatchdogReport, *, joined: bool
    ) -> None:
        """Record a worker's watchdog report.

        Until it has `joined` this generation, its step, pace and NCCL state are the last one's.
        """
        if rank in self._workers and (worker := self._workers[rank]).child is child:
            old = {"done": 0, "pace": None, "looping": False, "gpu": None}
            worker.tracker.add_report(
                watchdog if joined else watchdog.model_copy(update=old), time.monotonic()
            )

    async def run(self) -> None:
        """Report the ranks' vitals once a second, and more often while one is stalled."""
        for tick in itertools.count():
            before = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            if now - before > 3 * _TICK_SECONDS:
                continue  # this agent was delayed, and has not yet read the latest reports
            live = {
                rank: one for rank, one in self._workers.items() if not one.child.exit_code.done()
            }
            stalled = [
                one for one in live.values() if now > one.tracker.progressed_at + _STALL_SECONDS
            ]
            for worker in stalled if tick % _MEASURE_TICKS == 0 else ():
                self._inspect(worker, now)
            if self._workers and (
                (stalled and self.nodes <= _FEW_NODES) or tick % _REPORT_TICKS == 0
            ):
                ranks = [
                    self._redacted(one.tracker.vitals(rank, now)) for rank, one in live.items()
                ]
                self._client.send(msg.Vitals(generation=self._generation, ranks=ranks))
                self._workers = live

    def _inspect(self, worker: _WatchedWorker, now: float) -> None:
        tracker = worker.tracker
        source = tracker.watchdog and tracker.watchdog.source
        if not worker.child.pid.done():
            return
        if not (used := usage.read(source.pid if source else worker.child.pid.result())):
            return
        tracker.add_usage(used, now)
        if (
            not source
            or used.stopped
            or now < tracker.reported_at + WATCHDOG_SILENCE_SECONDS
            or tracker.dumped
        ):
            return
        if worker.stack_requested > tracker.reported_at:
            lines = usage.dumped_stack(source)
            own = bool(lines) and stacks.is_own_code(stacks.from_dump(lines))
            tracker.dumped_own_code = own and not _is_in_micro_batch(source)
            lines = lines[-_MAX_FRAMES:]
            tracker.dumped, tracker.dumped_place = "\n".join(lines), "".join(lines[-1:]).strip()
        elif tracker.vitals(0, now).idle > WATCHDOG_SILENCE_SECONDS:
            _LOG.debug("No report from pid %d, so it is asked for its stack", source.pid)
            worker.stack_requested = now
            usage.ask_for_stacks(source)

    def _redacted(self, vitals: RankVitals) -> RankVitals:
        if not (vitals.watchdog and vitals.watchdog.stack):
            return vitals
        watchdog = vitals.watchdog.model_copy(
            update={"stack": self._client.redact(vitals.watchdog.stack)}
        )
        return vitals.model_copy(update={"watchdog": watchdog})


def _is_in_micro_batch(source: StackSource) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{source.pid}/fd/{source.flag}").read_bytes() == b"\x01"
    return False
