"""Finds the state that a supervised session starts from, and explains it to the user."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from regrow.core.common.adapters import AdapterTraits
from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.restore_sources import RestoreSource
from regrow.training.checkpoint.restorer import Restorer
from regrow.training.checkpoint.storage_tiers import StorageTiers
from regrow.training.distributed.transfer import StoreExchange
from regrow.training.state.snapshot import Snapshot

_log = logging.getLogger(__name__)


class StateFinder:
    """Runs the restorer for one rank, and remembers which tier the state came from and why."""

    def __init__(
        self,
        plan: GenerationPlan,
        rank: int,
        adapter: AdapterTraits,
        writer: AsyncCheckpointWriter,
        storage: StorageTiers,
        report: Callable[[ev.AgentReport], None],
    ) -> None:
        self.tier: ev.Tier = "new"
        self._plan, self._rank, self._adapter = plan, rank, adapter
        self._writer, self._storage, self._report = writer, storage, report
        self._source = self._why = ""
        self._exchange: StoreExchange | None = None

    def find(
        self,
        store: dist.Store,
        held: Snapshot | None,
        held_steps: Sequence[int | None],
        while_waiting: Callable[[], None],
    ) -> RestoreSource | None:
        """Agree with the other ranks on the newest state. None in a new job. Every rank calls.

        `held` is this worker's replica from the last generation, and `held_steps` each rank's step.
        """
        plan = self._plan
        # Kept, as it numbers its keys and an unprotected script may search more than once.
        world_size = plan.rendezvous.nodes * plan.rendezvous.procs_per_node
        self._exchange = self._exchange or StoreExchange(store, self._rank, world_size)
        restorer = Restorer(
            plan, self._exchange, self._writer, self._storage, self._report, while_waiting
        )
        if self._adapter.reentrant:
            found = restorer.find_state(held, held_steps)
        else:  # no state outlives its process
            found = restorer.find_saved_state()
        start, self.tier, self._source, self._why = found
        step = start.step if start else 0
        _log.debug("rank %d is at step %d: %s", self._rank, step, self.explain())
        return start

    def explain(self) -> str:
        """Say where the state came from, and why no faster tier had it."""
        retraining, dispute = self._plan.retraining, self._plan.checks.dispute
        if self.tier == "new" and retraining.score_only:
            return "scoring a model, with no training"
        if self.tier == "new":
            warm = ", from the current model's weights" if retraining.init_from else ""
            return f"starting at step 0{warm}"
        why = self._why
        if not self._adapter.keeps_state:  # so no worker could have held it
            why = "memory had nothing newer" if why and self.tier != "memory" else ""
        elif dispute and dispute.cause == "corruption" and self.tier == "storage":
            why = "later steps may hold corrupted data"
        return f"state from {self._source}" + (f", as {why}" if why else "")

    def explain_mismatch(self, difference: str) -> str:
        """Say that the state does not fit the script's objects, and what to do about it."""
        if self._plan.restore.start_from:
            advice = "Name a checkpoint of this script, or leave --from out."
        elif self.tier == "storage":
            advice = "Change the script back, or start over with --fresh."
        else:
            advice = "Build the same objects on every rank, each time the function is entered."
        source = "rank 0's state" if self.tier == "new" else self._source
        return f"{source} does not fit the script: {difference}. {advice}"

    def compare_sample_order(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
        """Return a notice if the order of samples has changed, or refuse if that loses samples."""
        changed = [name for name, value in now.items() if saved.get(name) != value]
        if not changed:
            return None
        changes = ", ".join(
            f"{'the dataset length' if name == 'length' else name} was {saved.get(name)} "
            f"and is now {now[name]}"
            for name in changed
        )
        if changed == ["micro_batch"] and "shards" in now:
            effect = "each sample is still used once, but in another order"
        elif changed == ["micro_batch"]:
            effect = "each step has the same samples, but other rounding and random numbers"
        elif self._plan.restore.start_from:
            effect = "the order of samples starts anew from this step"
        else:
            raise BadInput(
                f"{self._source} does not fit the script: {changes}, so samples would be skipped "
                "or repeated. Change it back, accept that with --from CHECKPOINT, or use --fresh."
            )
        return f"{changes}: {effect}"
