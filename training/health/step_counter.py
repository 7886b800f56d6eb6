"""Counts the steps of an unprotected script, through torch's global optimizer hooks."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from itertools import islice, takewhile

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from regrow.core.health import stacks
from regrow.core.protocol.messages import StepsSeen
from regrow.training import torch_compat
from regrow.training.health import stack_frames
from regrow.training.health.batch_check import BatchCheck
from regrow.training.state import shards
from regrow.training.util.agent_link import AgentLink

# Steps that come faster than this, for longer than a burst, are reported several at a time.
_REPORTS_PER_SECOND, _BURST = 50, 200
_PRIMING_DEPTH = 10
_WEIGHTS_SAMPLED = 16  # of each of three parameters


class _WeightSample:
    """A few weights, to identify a step by. A GPU's are copied asynchronously, so no step waits."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._parts: list[torch.Tensor] = []
        self._copied: torch.cuda.Event | None = None
        self._value = 0
        # A tensor subclass may not allow this, and no script must fail for it.
        with contextlib.suppress(Exception):
            self._take(optimizer.param_groups[0]["params"])

    def _take(self, parameters: Sequence[torch.Tensor]) -> None:
        chosen = [
            next(one for one in parameters if one.requires_grad),
            next(one for one in reversed(parameters) if one.requires_grad),
            parameters[len(parameters) // 2],
        ]
        for parameter in chosen:
            local = shards.local(parameter).detach()
            stride = max(local.numel() // _WEIGHTS_SAMPLED, 1)
            flat = local.as_strided((local.numel() // stride,), (stride,))
            self._parts.append(flat if flat.is_cpu else flat.to("cpu", non_blocking=flat.is_cuda))
        if flat.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(flat.device))
        else:
            self.fingerprint()

    def wait(self) -> int:
        if self._copied:
            self._copied.synchronize()
        return self.fingerprint()

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def fingerprint(self) -> int:
        """Return the weights' hash, or 0 if none could be taken."""
        if parts := self._parts:
            self._parts = []
            # Unlike a string's, a number's hash is the same in every process.
            self._value = hash(tuple(tuple(part.tolist()) for part in parts))
        return self._value


class StepCounter:
    """Reports a script's optimizer steps to the agent.

    With several optimizers, a new step begins when one of them runs for the second time.
    """

    def __init__(self, link: AgentLink) -> None:
        self.loop: list[stacks.StackFrame] = []  # the frames around the first step
        self._link, self._pid = link, os.getpid()
        self._reports = os.environ.get("RANK") == "0"
        self._batch = BatchCheck(link) if self._reports else None
        self._entered = self._primed = False
        self._stepped: set[int] = set()
        self._first: StepsSeen | None = None
        self._samples: deque[_WeightSample] = deque()  # whose copies may be under way
        self._fingerprints: list[int] = []
        self._made = self._reported = 0
        self._next_report = 0.0
        self._lock = threading.Lock()
        # Or a compiled `optimizer.step` would be compiled again as these counts change.
        before, after = map(torch.compiler.disable, (self._before, self._after))
        self.hooks = [
            register_optimizer_step_pre_hook(before),
            register_optimizer_step_post_hook(after),
            *(self._batch.hooks if self._batch else ()),
        ]

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if os.getpid() != self._pid or (self.loop and not self._reports):
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return  # a CUDA graph allows no query, and its replays call no hook
        if not hasattr(optimizer, "state"):  # a wrapper that has skipped `Optimizer.__init__`
            return
        if _is_priming(optimizer):
            self._primed = True
            return
        if not self.loop:
            calls = stack_frames.calls(sys._getframe())
            self.loop = list(takewhile(lambda call: "/torch/optim/" not in call[0], calls))
        if self._batch:
            self._entered = True
            if not self._made:
                self._batch.finish()
                self._first = self._describe(optimizer)

    def _describe(self, optimizer: Optimizer) -> StepsSeen:
        step = None
        with contextlib.suppress(Exception):
            holders = [*optimizer.state.values(), *optimizer.param_groups]
            step = max(int(one["step"]) for one in holders if "step" in one)
        if self._primed and step == 1:
            step = 0
        has_state = any(optimizer.state.values()) and not self._primed
        return StepsSeen(
            made=0,
            first_fingerprint=_WeightSample(optimizer).wait(),
            optimizer_step=step,
            has_optimizer_state=has_state,
        )

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if not (self._entered and self._batch):  # one that wraps another has been counted with it
            return
        self._entered = False
        # By its first parameter, as a script may make its optimizer anew for each step.
        key = next((id(one) for group in optimizer.param_groups for one in group["params"]), 0)
        if self._made and key not in self._stepped:
            self._stepped.add(key)
            return
        self._stepped = {key}
        if not self._made:
            self._batch.finish()  # the forward pass may have been in a closure
            self._batch.cancel()
        self._samples.append(_WeightSample(optimizer))
        with self._lock:
            self._made += 1
            while self._samples and self._samples[0].is_ready():
                self._fingerprints.append(self._samples.popleft().fingerprint())
        if (now := time.monotonic()) >= self._next_report:
            earliest = now - _BURST / _REPORTS_PER_SECOND
            self._next_report = max(self._next_report, earliest) + 1 / _REPORTS_PER_SECOND
            self.flush()

    def flush(self) -> None:
        """Report the steps not yet reported. Any thread may call it, as it never touches a GPU."""
        with self._lock, contextlib.suppress(OSError):  # the script may have closed the link
            if self._made == self._reported or not (self._first and self._batch):
                return
            update = {
                "made": self._made,
                "fingerprints": self._fingerprints,
                "pending": len(self._samples),
                "samples": self._batch.finish(),
            }
            self._reported, self._fingerprints = self._made, []
            self._link.send(self._first.model_copy(update=update))


def _is_priming(optimizer: Optimizer) -> bool:
    """Whether this is the dummy update with which DCP's `get_state_dict` allocates the state."""
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    if optimizer.state or (isinstance(rate, float) and rate):
        return False
    callers = islice(traceback.walk_stack(sys._getframe()), _PRIMING_DEPTH)
    return any(
        frame.f_code.co_name == torch_compat.OPTIMIZER_PRIMING_FUNCTION for frame, _ in callers
    )
