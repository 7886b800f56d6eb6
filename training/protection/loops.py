"""Follows a script's place in its nested `guard.loop`s, saves it with each step, and returns to it.

A step is saved as the next pass begins, so the code that follows an inner loop is part of it. To
resume, the loops that had ended yield nothing, each open one yields its current item again, and
the state is loaded once more on arrival.
"""

import atexit
import dis
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.training.cursors.cursor import Cursor
from regrow.training.cursors.idle_loaders import IdleLoaders
from regrow.training.discovery import frames, refusals
from regrow.training.discovery.change_codec import generator_state, set_generator_state
from regrow.training.protection import replay
from regrow.training.protection.batch_keeper import BatchKeeper
from regrow.training.protection.chosen_data import require_independent
from regrow.training.protection.pending_gradients import PendingGradients
from regrow.training.protection.protector import Protector
from regrow.training.protection.step_count import StepCount
from regrow.training.protection.variables import Variables, script_frames, script_variables
from regrow.training.state.encoding import decode, encode
from regrow.training.state.flat_values import Values, prefixed, under
from regrow.training.util import seeds

# What a frame runs as it drops a loop's iterator for a `break` or a `return`, and not for an error.
_LEAVING = ("POP_TOP", "POP_ITER")


@dataclass
class _Pass:
    """One pass of a loop, or the script's code outside every loop."""

    start: Values = field(default_factory=dict)  # the moment at which it began
    loops: int = 0  # that have begun in it
    ends: dict[str, Values] = field(default_factory=dict)  # the moment at which each ended, by line
    broken: "_Loop | None" = None  # its last loop, if that was left early
    has_steps_inside: bool = False  # a step has ended in one of its loops


@dataclass
class _Loop:
    ordinal: int  # among the loops of the pass that it is in
    line: str
    cursor: Cursor
    step: int  # the last one before it began
    current: _Pass = field(default_factory=_Pass)
    has_inner: bool = True  # until a pass has shown otherwise


class ProtectedLoops:
    """The loops of a script under `regrow run`."""

    def __init__(self, protector: Protector, count: StepCount) -> None:
        self._protector, self._count, self._pid = protector, count, os.getpid()
        self._target = protector.position  # until the script has got back to it
        self._outside, self._open = _Pass(), list[_Loop]()
        self._last: _Loop | None = None  # the last outermost loop
        self._keeper = BatchKeeper(protector)
        self._idle_loaders = IdleLoaders(script_variables)
        self._variables: Variables | None = None  # once the first loop has begun
        self._searched, self._checked = set[str](), set[str]()  # by the loops' lines
        learned = (self._target or {}).get("gradients", ())
        self._gradients = PendingGradients(protector.app_state.optimizers, learned)
        self._digest = ""
        self._delayed = 0  # the last step that was considered for saving
        self._end_replay: Callable[[], None] = lambda: None
        self._has_resumed = self._has_ended_loop = self._is_saved = False
        atexit.register(self._save_at_exit)

    @property
    def is_replaying(self) -> bool:
        return self._target is not None

    def iterate(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Yield what is left of one loop."""
        with self._protector.operation():
            loop = self._begin(iterable)
        if loop is None:
            return
        is_first = True
        try:
            for item in self._items(loop):
                with self._protector.operation():
                    self._begin_pass(loop, is_first=is_first)
                began, is_first = self._count.updates, False
                try:
                    yield item
                finally:
                    self._count.end_pass(began)
                self._end_pass(loop)
        except GeneratorExit:
            self._end_early(loop)
            raise
        with self._protector.operation():
            self._end(loop, broke=False)

    @property
    def _pass(self) -> _Pass:
        return self._open[-1].current if self._open else self._outside

    @property
    def _is_edited(self) -> bool:
        return self._target is not None and self._target["script"] != self._digest

    def _begin(self, iterable: Iterable[Any]) -> _Loop | None:
        """Open a loop. None for one that had ended before the step that the script resumes from."""
        outer, depth, line, protector = self._pass, len(self._open), _line(), self._protector
        ordinal, outer.loops, outer.broken = outer.loops, outer.loops + 1, None
        if not depth:
            self._search(line, is_later=ordinal > 0)
        self._check_data(iterable, line)
        saved = None
        if (target := self._target) is not None:
            if ordinal < target["ordinals"][depth]:
                if end := under(f"{depth}/end {line}", target):
                    outer.ends[line] = end
                    self._return_to(end)
                return None
            saved = under(f"{depth}/cursor", target)
        cursor = Cursor(iterable, saved, protector.saved_world_size, protector.world_size)
        self._open.append(_Loop(ordinal, line, cursor, self._count.step))
        self._last = self._open[0]
        return self._open[-1]

    def _items(self, loop: _Loop) -> Iterable[Any]:
        target = self._target
        if target is None or not target["broke"]:
            return loop.cursor
        if self._is_edited:  # perhaps in the condition for that `break`
            return loop.cursor
        return ()

    def _search(self, line: str, *, is_later: bool) -> None:
        """Look for state that the script has not listed, once for each outermost loop."""
        search = self._protector.app_state.unlisted.search
        if self._variables is None:
            self._variables, self._digest = Variables(search), replay.script_digest()
            self._end_replay = replay.keep_saved_files() if self._target else self._end_replay
        if line not in self._searched:
            self._searched.add(line)
            if self._target is None or self._protector.is_new_run:
                many = self._protector.world_size > 1
                refusals.require_restorable(ranks_can_be_lost=many, restores_counters=True)
            search.scan_phase(follows_training=is_later)

    def _check_data(self, iterable: Iterable[Any], line: str) -> None:
        protector = self._protector
        if line not in self._checked and (self._target is None or protector.is_new_run):
            self._checked.add(line)
            require_independent(iterable, script_frames(), protector.app_state.optimizers)

    def _begin_pass(self, loop: _Loop, *, is_first: bool) -> None:
        assert self._variables
        depth, count, target = len(self._open) - 1, self._count, self._target
        if is_first and depth:
            self._variables.watch_modules()
        # Between two epochs, the inner loop's first pass saves: only its cursor knows the data.
        is_due, loop.current = not loop.current.has_steps_inside, _Pass()
        if target is not None:
            if loop.cursor.taken > 1:
                replay.advance_enumerates(loop.cursor.taken - 1)
            if depth + 1 < len(target["ordinals"]):
                loop.current.start = under(f"{depth}/start", target)
                self._return_to(loop.current.start)
                return
        if not self._has_resumed:
            self._resume()
        elif is_due and count.step > self._protector.step and count.is_between_steps:
            self._save_unless_pending()
        if loop.has_inner:
            loop.current.start = self._moment()

    def _end_pass(self, loop: _Loop) -> None:
        if loop not in self._open:
            raise BadInput(
                "guard.loop: an inner loop goes on after the pass in which it began has ended. "
                "Loops must nest. To draw batches without end, write "
                "`for epoch in guard.loop(itertools.count())` around `guard.loop(loader)`."
            )
        while self._open[-1] is not loop:  # left early, with its iterator still in a variable
            self._end(self._open[-1], broke=True)
        loop.has_inner = loop.current.loops > 0
        if self._target is not None:
            raise BadInput(
                f"guard.loop: step {self._protector.step} ended in a loop inside `{loop.line}`, "
                "which the script does not come to again. Change the script back, or start over "
                "with --fresh."
            )

    def _end_early(self, loop: _Loop) -> None:
        """Python is closing the iterator, where no error can be raised."""
        script = [*frames.loop_frames()][-1:]
        if loop not in self._open or not script or os.getpid() != self._pid:
            return
        operation = dis.opname[script[0].f_code.co_code[script[0].f_lasti]]
        try:
            with self._protector.operation():
                while loop in self._open:
                    self._end(self._open[-1], broke=True, may_save=operation in _LEAVING)
        except Exception as error:  # noqa: BLE001 - the controller decides what follows
            self._protector.fail(error)

    def _end(self, loop: _Loop, *, broke: bool, may_save: bool = True) -> None:
        if (target := self._target) is not None:
            if not may_save:
                self._open.pop()
                return
            if target["broke"] and not self._is_edited and self._protector.is_new_run:
                self._protector.notice(
                    f"the script left its loop with `break` at step {self._protector.step}, and "
                    "goes on from there only once its source or arguments have changed"
                )
            self._resume()
        elif len(self._open) == 1 and may_save and self._count.step > self._protector.step:
            self._save(_with_broken(loop) if broke else [loop], last=True, broke=broke)
        elif len(self._open) == 1 and may_save and self._count.step and not self._is_saved:
            self._save([loop], last=True, broke=broke)
        self._open.pop()
        self._has_ended_loop = True
        self._pass.broken = loop if broke else None
        self._pass.has_steps_inside |= self._count.step > loop.step
        self._pass.ends[loop.line] = self._moment()
        loop.cursor.close()
        if target is not None and not self._open:  # the step may have come from memory
            self._protector.end_step(target, step=self._protector.step, last=True)
            self._is_saved = True

    def _resume(self) -> None:
        assert self._variables
        self._protector.resume(load_again=True)
        if (target := self._target) is not None:
            self._variables.restore(under("variables", target), is_edited=self._is_edited)
            is_resized = self._protector.saved_world_size != self._protector.world_size
            loaders = under("loaders", target)
            self._idle_loaders.restore(loaders, _loaders_of(self._open), is_resized=is_resized)
        self._end_replay()
        self._count.restore(self._protector.step)
        self._target, self._has_resumed, self._has_ended_loop = None, True, False
        self._keeper.begin()

    def _save_unless_pending(self) -> None:
        if self._count.step != self._delayed and not self._gradients.delay_step():
            self._save(self._open, last=False)
        self._delayed = self._count.step

    def _save(self, loops: list[_Loop], *, last: bool, broke: bool = False) -> None:
        """End a step. `loops` are the open ones, or with `last`, those that have just ended."""
        assert self._variables
        keeps_order = all(one.cursor.is_resizable for one in loops)
        self._keeper.check(is_whole=not (last or self._has_ended_loop), keeps_order=keeps_order)
        position: Values = {
            "ordinals": [one.ordinal for one in loops],
            "broke": broke,
            "script": self._digest,
            "batch": self._keeper.batch,
            "gradients": self._gradients.learned(),
            **prefixed("variables", self._variables.encode(with_discovered=False)),
            **prefixed("loaders", self._idle_loaders.state(_loaders_of(loops))),
        }
        outer = self._outside
        for depth, loop in enumerate(loops):
            is_innermost = depth == len(loops) - 1
            done = loop.cursor.taken - (not (last and is_innermost))
            position |= prefixed(f"{depth}/cursor", loop.cursor.state(done))
            position |= {} if is_innermost else prefixed(f"{depth}/start", loop.current.start)
            for line, end in outer.ends.items():
                position |= prefixed(f"{depth}/end {line}", end)
            outer = loop.current
        self._protector.end_step(position, step=self._count.step, last=last)
        self._has_ended_loop, self._is_saved = False, last

    def _save_at_exit(self) -> None:
        """Save for a script that has not let go of its loop's iterator, or has called `exit`."""
        has_failed = getattr(sys, "last_value", None) is not None
        if has_failed or os.getpid() != self._pid or not (self._has_resumed and self._last):
            return
        self._count.end_pass(0)
        if self._count.step > self._protector.step:
            self._save(self._open or _with_broken(self._last), last=True, broke=True)

    def _moment(self) -> Values:
        """What the script's code from here on may depend on, other than the listed objects."""
        assert self._variables
        own = {path: encode(generator_state(one), path, None) for path, one in self._generators()}
        return {
            "step": self._count.step,
            **prefixed("rng", seeds.RngState(self._protector.device).encoded()),
            **prefixed("generators", own),
            **prefixed("variables", self._variables.encode(with_discovered=True)),
        }

    def _return_to(self, moment: Values) -> None:
        assert self._variables
        if not moment:
            return
        self._count.restore(moment["step"])
        seeds.restore_encoded(under("rng", moment), self._protector.device)
        saved = under("generators", moment)
        for path, generator in self._generators():
            if path in saved:
                set_generator_state(generator, decode(saved[path], {}))
        variables = under("variables", moment)
        self._variables.restore(variables, is_edited=self._is_edited, checks=False)

    def _generators(self) -> Iterable[tuple[str, Any]]:
        found = self._protector.app_state.unlisted.search.generators
        return (found | self._protector.listed.generators).items()


def _loaders_of(loops: list[_Loop]) -> list[object]:
    return [one for loop in loops for one in loop.cursor.loaders]


def _with_broken(loop: _Loop) -> list[_Loop]:
    """A loop that was left early, and those inside it that the same `break`s have left."""
    inner = loop.current.broken
    return [loop, *_with_broken(inner)] if inner else [loop]


def _line() -> str:
    """Name a loop by its source, which an edit elsewhere in the file leaves as it is."""
    frame = next(frames.loop_frames())
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().replace("/", " ")
