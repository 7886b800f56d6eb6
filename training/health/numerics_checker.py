"""Checks a step's numbers before the optimizer gets them. All ranks reach the same verdict."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch

from regrow.core.common.errors import Diverged
from regrow.core.health import numerics
from regrow.training.app_state.objects import AppState
from regrow.training.distributed import transfer
from regrow.training.health.audits import Auditor
from regrow.training.reduction.reducers import Reducer
from regrow.training.reduction.step_totals import StepTotals
from regrow.training.state.numerics import checksum, find_non_finite
from regrow.training.state.snapshot import SnapshotRef

MAX_SKIPPED = 20  # in a row
_MAX_REPLAYS = 100
_AUDITED_OVERFLOWS = (2, 4, 8, 16)

Replay = Callable[[], Generator[Any, None, str]]


class NumericsFault(NamedTuple):
    """Wrong numbers in a step, and the ranks that had them. The controller decides what follows."""

    how: Literal["nonfinite", "corruption"]
    step: int
    ranks: list[int]
    error: str
    evidence: str = ""
    steady: bool = False  # those ranks gave the same wrong answer in every replay


class CheckedSession(Protocol):
    """What the checks need from a `Session`."""

    auditor: Auditor

    def collective(self) -> AbstractContextManager[None]: ...

    def notice(self, text: str) -> None: ...

    def report_fault(self, fault: NumericsFault) -> NoReturn: ...


class _Streak:
    """Counts consecutive steps in which some pass had a problem."""

    def __init__(self) -> None:
        self._last = self._length = 0

    def add(self, step: int) -> None:
        if step != self._last:
            self._last, self._length = step, self.up_to(step - 1) + 1

    def up_to(self, step: int) -> int:
        return self._length if step == self._last else 0


class NumericsChecker:
    """Checks each pass for NaN and Inf, and audits steps by comparing the ranks' checksums.

    `weights` are the paths of the weights that must stay finite.
    """

    def __init__(
        self,
        app_state: AppState,
        weights: frozenset[str],
        reducer: Reducer,
        scaler: torch.amp.GradScaler | None,
        session: CheckedSession,
    ) -> None:
        self._app_state = app_state
        self._weights = weights
        self._reducer = reducer
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        self._session = session
        self._skipped, self._overflows = _Streak(), _Streak()
        self._rounds = 0  # of replays, in the first pass of the last audit
        self._compares = self._replays = True
        self._deviated: Counter[int] = Counter()

    def check(self, step: int, totals: StepTotals) -> None:
        """Check a pass after its reduction. If this returns, an optimizer may run."""
        if not totals.gradients_finite:
            self._overflows.add(step)
        if self._skipped.up_to(step):  # later passes build on the one that was skipped
            self._drop_pass()
            return
        if self._is_finite(totals):
            return
        state = self._app_state.capture()[1]
        own = (
            self._reducer.own_part_is_finite(),
            find_non_finite(state, self._weights),
        )
        with self._session.collective():
            answers = transfer.from_all(own)
        if non_finite := {rank: path for rank, (_, path) in enumerate(answers) if path}:
            path = next(iter(non_finite.values()))
            what = f"`{path}` holds NaN or Inf before step {step}"
            if len(non_finite) < len(answers) and self._session.auditor.enabled:
                self._session.report_fault(
                    NumericsFault(
                        "corruption",
                        step,
                        list(non_finite),
                        f"{what}, on {name_ranks(list(non_finite))}",
                    )
                )
            raise Diverged.in_update(path, step - 1)
        ranks = [rank for rank, (finite, _) in enumerate(answers) if not finite]
        what = f"step {step} made NaN or Inf" + (f" on {name_ranks(ranks)}" if ranks else "")
        if not self._skipped.up_to(step - 1) and not self._session.auditor.may_skip(step):
            self._session.report_fault(NumericsFault("nonfinite", step, ranks, what))
        self._skip(step, what)

    def wants_audit(self, step: int) -> bool:
        """Whether repeated overflows call for an audit: a scaler hides a node's NaN as overflow."""
        return self._scaler is not None and self._overflows.up_to(step - 1) in _AUDITED_OVERFLOWS

    def _is_finite(self, totals: StepTotals) -> bool:
        if not totals.buffers_finite:
            return False
        # The scaler finds its scale by overflowing. A scale below 1 has another cause.
        scaled_too_far = self._scaler and not totals.gradients_finite and totals.loss_finite
        return totals.gradients_finite or bool(
            scaled_too_far and self._scaler and self._scaler.get_scale() >= 1
        )

    def _skip(self, step: int, what: str) -> None:
        if self._skipped.up_to(step - 1) >= MAX_SKIPPED:
            raise Diverged(
                f"{what}, as did the {MAX_SKIPPED} steps before it, on whichever node. The "
                "weights are still finite. Look at the data and the learning rate."
            )
        self._skipped.add(step)
        self._drop_pass()
        self._session.notice(f"{what}, so its update is skipped")

    def _drop_pass(self) -> None:
        self._reducer.restore_buffers()
        if not self._scaler:  # which skips the update by itself, and needs gradients to do so
            self._reducer.trained.clear()

    def audit(self, step: int, state_ref: SnapshotRef, replay: Replay) -> Iterator[Any]:
        """Compare the replicas, and their gradients for one and the same micro-batch."""
        self._rounds = 0
        if not self._compares:
            return
        tensors = state_ref.captured.tensors
        held = [
            one
            for path, one in tensors.items()
            if path in self._weights or path.startswith("optimizer.")
        ]
        answers = [{one} for one in self._gather(checksum(held))]
        if not self._agree(step, answers, "weights or optimizer state"):
            self._compares = False
            self._session.notice(
                "the replicas all differ, so silent data corruption cannot be found"
            )
            return
        on_gpu = any(one.is_cuda for one in held)
        # With a collective, a rank's gradients may rightly depend on its number.
        shares = any(self._gather("seen" if self._reducer.collectives.seen else ""))
        if shares or (on_gpu and not torch.are_deterministic_algorithms_enabled()):
            self._stop_replays()
        if self._replays and not (yield from self._compare_gradients(step, replay, 1)):
            self._stop_replays()
        self._session.auditor.passed(state_ref)

    def audit_again(self, step: int, replay: Replay) -> Iterator[Any]:
        """Repeat the audit in a later pass, with as many replays as the first had.

        So a list that the script has filled batch by batch in one pass still fits the next.
        """
        if not self._replays:
            for _ in range(self._rounds):
                with self._app_state.unlisted.untouched():
                    yield from replay()
        elif self._rounds and not (yield from self._compare_gradients(step, replay, self._rounds)):
            self._stop_replays()

    def _stop_replays(self) -> None:
        if self._replays:
            self._replays = False
            self._session.notice(
                "one micro-batch need not give the same gradients twice, so only the replicas' "
                "checksums are compared. Deterministic kernels, and no random generator or "
                "collective of the script's own in that loop, would let more be found"
            )

    def _compare_gradients(
        self, step: int, replay: Replay, least: int
    ) -> Generator[Any, None, bool]:
        """Replay until a mismatch is explained. False if the script is not deterministic."""
        rounds: list[list[str]] = []
        most = self._rounds or _MAX_REPLAYS
        while len(rounds) < most:
            with self._app_state.unlisted.untouched():
                found = yield from replay()
            rounds.append(self._gather(found))
            self._rounds = max(self._rounds, len(rounds))
            if len(rounds) < least:
                continue
            answers = list(zip(*rounds, strict=True))
            if not (deviated := numerics.deviations(answers)):
                return True
            culprit = numerics.weigh(self._deviated + deviated, len(answers))
            if culprit != "unclear":
                sets = list(map(set, answers))
                return culprit != "the job" and self._agree(
                    step, sets, "gradients for a micro-batch"
                )
        self._deviated += deviated
        self._session.notice(
            f"in step {step}, {name_ranks(sorted(deviated))} had other gradients than the rest in "
            f"{deviated.total()} of {len(rounds)} replays, too few to tell a fault from chance"
        )
        return True

    def _gather(self, answer: str) -> list[str]:
        with self._session.collective():
            return transfer.from_all(answer)

    def _agree(self, step: int, answers: list[set[str]], what: str) -> bool:
        """Report the ranks that differ from the rest. False if there is no common answer at all."""
        found = numerics.find_disagreement(answers)
        if found and found.ranks:
            culprit = (
                "half of the ranks" if len(found.ranks) == len(answers) else name_ranks(found.ranks)
            )
            error = f"in step {step}, {culprit} had other {what} than the rest"
            evidence = ", ".join(
                f"rank {rank}: {' and '.join(sorted(answers[rank])[:3])}"
                for rank in sorted({*found.ranks[:4], *range(min(len(answers), 4))})
            )
            steady = found.steady and what.startswith("gradients")
            self._session.report_fault(
                NumericsFault(
                    "corruption", step, found.ranks, error, f"checksums of {evidence}", steady
                )
            )
        return found is not None


def name_ranks(ranks: list[int]) -> str:
    """Name some ranks in a sentence."""
    named = ", ".join(map(str, ranks[:8])) + " and more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {named}"
