"""Tracks the machines that a run avoids, and drains those that are proven faulty."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from regrow.core.common.text import one_line
from regrow.core.common.units import count
from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.config.spec import JobSpec
from regrow.core.recovery.node_pool import RemovalReason, max_repairs
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.slurm.client import SlurmClient, SlurmRefused

# For each node lost on it. After that, a suspect machine is better than waiting in the queue.
SUSPICION_SECONDS = 60.0
_HYPERPOD_FILE = Path("/opt/ml/config/resource_config.json")


class BadHosts:
    """What a run knows against Slurm's machines: suspected after a loss, or proven faulty."""

    def __init__(
        self, spec: JobSpec, section: SlurmSpec, client: SlurmClient, notes: list[str]
    ) -> None:
        self._job = spec.name
        self._client = client
        self._notes = notes
        self._repair = section.repair
        self._max_repairs = max_repairs(spec)
        self._repairs = 0
        self._losses: dict[str, dict[str, float]] = defaultdict(dict)
        self._proven: set[str] = set()
        self._drained: set[str] = set()

    def record_loss(self, host: str, node: str, removal: RemovalReason | None) -> None:
        """Count a lost node against its machine."""
        self._losses[host].setdefault(node, time.monotonic())
        if removal and removal.proven:
            self._proven.add(host)

    def avoided(self, waiting_since: float | None = None) -> frozenset[str]:
        """Return the machines that a request which has waited since then must exclude.

        With no time, only those that are proven faulty.
        """
        suspects = {
            host
            for host, losses in self._losses.items()
            if waiting_since is not None
            and time.monotonic()
            < max(waiting_since, *losses.values()) + SUSPICION_SECONDS * len(losses)
        }
        return frozenset(self._proven | suspects)

    def losses(self, host: str) -> int:
        """Return how many nodes were lost on the machine."""
        return len(self._losses.get(host, ()))

    def is_excluded(self, host: str, among: Iterable[str]) -> bool:
        """Whether a machine of an allocation must not be used again.

        A suspect gets one more chance than the others have needed: what fails on every machine
        alike, such as a typo in `setup`, is not their fault.
        """
        suspect = self.losses(host) > min(map(self.losses, among)) + 1
        return suspect or host in self._proven or host in self._drained

    def report(self, host: str, removal: RemovalReason | None, *, reboot: bool) -> None:
        """Drain a faulty machine while the job still holds it, so that no other job lands on it."""
        if not (removal and removal.proven) or self._repair == "exclude":
            return
        only = f"{host} is only excluded from this run"
        if self._repairs >= self._max_repairs:
            done = count(self._repairs, "machine")
            self._notes.append(f"{only}, which has taken {done} out of the cluster already")
            return
        try:
            self._notes.append(self._drain(host, removal.reason, reboot=reboot))
        except ProviderError as error:
            verb = "refuses" if isinstance(error, SlurmRefused) else "could not be asked"
            self._notes.append(f"{only}, as Slurm {verb} to take it out: {error}")
            return
        # Slurm keeps it out from here on, and it may come back repaired under the same name.
        self._drained.add(host)
        self._proven.discard(host)
        self._losses.pop(host, None)

    def _drain(self, host: str, why: str, *, reboot: bool) -> str:
        hyperpod = self._repair == "hyperpod" or (
            self._repair == "auto" and _HYPERPOD_FILE.exists()
        )
        found = self._client.hosts(names=host).get(host)
        out = ("fail", "drain") if hyperpod else ("fail", "drain", "down")
        if found and found.state.startswith(out):
            return f"{host} is {found.state} in Slurm already, and its reason stands"
        action = f"Action:{'Reboot' if reboot else 'Replace'}"
        reason = action if hyperpod else one_line(f"Regrow job {self._job}: it {why}", 200)
        state = "FAIL" if hyperpod else "DRAIN"
        self._client.run(
            "scontrol", "update", f"NodeName={host}", f"State={state}", f"Reason={reason}"
        )
        self._repairs += 1
        if hyperpod:
            return f"HyperPod is asked to repair {host} ({action})"
        return f"{host} is drained. `scontrol update NodeName={host} State=RESUME` undoes that"
