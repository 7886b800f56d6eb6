"""Follows the pulses of a node's ranks, and tells the controller how they are doing."""

import asyncio
import contextlib
import itertools
import time
from pathlib import Path

from regrow.core import messages as msg
from regrow.core import stacks
from regrow.core.vitals import MUTE_SECONDS, Pulse, RankVitals, Source, Tracker
from regrow.infra.agent import usage
from regrow.infra.agent.children import Child
from regrow.infra.agent.uplink import Uplink

_TICK_SECONDS = 0.25
_STALL_SECONDS = 0.5
_CALM_TICKS = 4
_MEASURE_TICKS = 2
_MOST_FRAMES = 30
# A step of a large job often counts as a stall, and its controller could not hear of each tick.
_FEW_NODES = 64


class _Patient:
    def __init__(self, child: Child) -> None:
        self.child = child
        self.tracker = Tracker(time.monotonic())
        self.asked = 0.0


class Bedside:
    def __init__(self, uplink: Uplink) -> None:
        self.nodes = 1  # of the job
        self._uplink = uplink
        self._generation = 0
        self._patients: dict[int, _Patient] = {}

    def attend(self, generation: int, rank: int, child: Child) -> None:
        if generation != self._generation:
            self._generation, self._patients = generation, {}
        self._patients[rank] = _Patient(child)

    def hear(self, rank: int | None, child: Child, pulse: Pulse, *, joined: bool) -> None:
        """Until it has `joined` this generation, its steps, pace and NCCL are the last one's."""
        if rank in self._patients and (patient := self._patients[rank]).child is child:
            old = {"done": 0, "pace": None, "looping": False, "gpu": None}
            patient.tracker.hear(
                pulse if joined else pulse.model_copy(update=old), time.monotonic()
            )

    async def keep_watch(self) -> None:
        for tick in itertools.count():
            before = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            if now - before > 3 * _TICK_SECONDS:
                continue  # this agent was held up, and has yet to read the pulses that it missed
            live = {
                rank: one for rank, one in self._patients.items() if not one.child.exit_code.done()
            }
            stalled = [
                one for one in live.values() if now > one.tracker.progressed + _STALL_SECONDS
            ]
            for patient in stalled if tick % _MEASURE_TICKS == 0 else ():
                self._examine(patient, now)
            if self._patients and (
                (stalled and self.nodes <= _FEW_NODES) or tick % _CALM_TICKS == 0
            ):
                ranks = [
                    self._redacted(one.tracker.vitals(rank, now)) for rank, one in live.items()
                ]
                self._uplink.send(msg.Vitals(generation=self._generation, ranks=ranks))
                self._patients = live

    def _examine(self, patient: _Patient, now: float) -> None:
        tracker = patient.tracker
        source = tracker.pulse and tracker.pulse.source
        if not patient.child.pid.done():
            return
        if not (used := usage.read(source.pid if source else patient.child.pid.result())):
            return
        tracker.measure(used, now)
        if not source or used.stopped or now < tracker.heard + MUTE_SECONDS or tracker.dumped:
            return
        if patient.asked > tracker.heard:
            lines = usage.dumped_stack(source)
            own = bool(lines) and stacks.is_own_code(stacks.from_dump(lines))
            tracker.dumped_own_code = own and not _is_in_micro_batch(source)
            lines = lines[-_MOST_FRAMES:]
            tracker.dumped, tracker.dumped_place = "\n".join(lines), "".join(lines[-1:]).strip()
        elif tracker.vitals(0, now).idle > MUTE_SECONDS:
            patient.asked = now
            usage.ask_for_stacks(source)

    def _redacted(self, vitals: RankVitals) -> RankVitals:
        if not (vitals.pulse and vitals.pulse.stack):
            return vitals
        pulse = vitals.pulse.model_copy(update={"stack": self._uplink.redact(vitals.pulse.stack)})
        return vitals.model_copy(update={"pulse": pulse})


def _is_in_micro_batch(source: Source) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{source.pid}/fd/{source.flag}").read_bytes() == b"\x01"
    return False
