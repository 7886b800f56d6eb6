"""Runs jobs' agents on pool nodes, and cleans each node before the next job gets it."""

import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.scheduler.allocations import Allocations, Binding, ReclaimNotice, TenantAllocation
from regrow.core.scheduler.governor_messages import Supply
from regrow.infra.controller.controller import Controller
from regrow.infra.providers.pooled.governor_socket import JobConnection
from regrow.infra.state.home import JobFolder

# The job has the same deadline, and should be the one to act on it.
_DEADLINE_MARGIN_SECONDS = 5.0


class NodeBinder:
    """Binds jobs' nodes to pool nodes. A released node is dirty until it has been cleaned."""

    def __init__(
        self, pool: Controller, allocations: Allocations, on_change: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._allocations = allocations
        self._on_change = on_change
        self._agent_exits: dict[str, Future[msg.Reply]] = {}  # each resolves when its agent ends
        self._gone: dict[str, dict[str, str]] = {}  # by job and node, until it is released
        # Nothing is known of what the last governor left on them.
        unbound = [
            node.id
            for node in pool.state.nodes_with("admitted")
            if node.id not in allocations.bindings
        ]
        self._dirty: dict[str, float] = dict.fromkeys(unbound, 0.0)
        self._last_job: dict[str, str] = {}  # of the dirty nodes, where it is known
        self._cleanups: dict[str, Future[msg.Reply]] = {}

    @property
    def dirty(self) -> set[str]:
        return set(self._dirty)

    def is_saving(self, job: str) -> bool:
        """Return whether agents of a job whose controller died may still be saving."""
        return any(self._dirty[node] for node, by in self._last_job.items() if by == job)

    def release_job(self, job: str, *, save_seconds: float = 0.0) -> None:
        """Unbind all of a job's nodes, and give their agents `save_seconds` to save."""
        for node in [
            node for node, binding in self._allocations.bindings.items() if binding.job == job
        ]:
            self._unbind(node, None, save_seconds)
        self._gone.pop(job, None)

    def release_finished(self, connections: Mapping[str, JobConnection]) -> None:
        """Unbind each node that was released or lost, whose agent ended, or that is overdue."""
        state = self._pool.state
        for node, binding in list(self._allocations.bindings.items()):
            connection, agent_exit = connections.get(binding.job), self._agent_exits.get(node)
            notice = self._allocations.notice_for(node)
            if connection and binding.node not in connection.demand.nodes:
                if removal := connection.demand.faulty.get(binding.node):
                    self._mark_faulty(node, f"{removal.reason}, as {binding.node} of {binding.job}")
                self._unbind(node, None)
            elif (known := state.nodes[node]).status != "admitted":
                reason = known.loss.reason if known.loss else "has left it"
                self._unbind(node, f"is gone with the cluster's {node}, which {reason}")
            elif agent_exit and agent_exit.done() and not agent_exit.exception():
                self._unbind(node, agent_exit.result().error or "has ended")
            elif notice and time.time() > (notice.deadline or 0) + _DEADLINE_MARGIN_SECONDS:
                self._unbind(node, "was taken back, as the job's grace period ran out")

    def _mark_faulty(self, node: str, reason: str) -> None:
        lost = ev.NodeLost(node=node, how="faulty", reason=reason)
        self._pool.decide(lambda state: lost if state.nodes[node].status == "admitted" else None)

    def _unbind(self, node: str, why: str | None, save_seconds: float = 0.0) -> None:
        binding = self._allocations.bindings.pop(node)
        self._allocations.reclaim(binding.job, node)
        self._agent_exits.pop(node, None)
        self._dirty[node], self._last_job[node] = save_seconds, binding.job
        if why:
            self._gone.setdefault(binding.job, {})[binding.node] = why

    def clean_nodes(self) -> None:
        """Ask each dirty node to end its last job's processes, and note those that have."""
        for node, save_seconds in list(self._dirty.items()):
            reply = self._cleanups.get(node)
            done = reply and reply.done() and not (reply.exception() or reply.result().error)
            if done or self._pool.state.nodes[node].status not in ("joined", "admitted"):
                del self._dirty[node]
                self._cleanups.pop(node, None)
                self._last_job.pop(node, None)
            elif not reply or reply.done():
                self._cleanups[node] = self._call(node, msg.StopJobAgent(save_seconds=save_seconds))

    def assign(self, job: str, connection: JobConnection) -> None:
        """Bind a job's waiting nodes to the clean pool nodes that it was granted."""
        wanted, allocations = connection.demand.nodes, self._allocations
        gone = self._gone[job] = {
            n: why for n, why in self._gone.get(job, {}).items() if n in wanted
        }
        bound = {binding.node for binding in allocations.bindings.values() if binding.job == job}
        waiting = [name for name in wanted if name not in bound and name not in gone]
        free = [node for node in allocations.unbound(job) if node not in self._dirty]
        for name, node in zip(waiting, free, strict=False):
            allocations.bindings[node] = Binding(id=uuid.uuid4().hex, job=job, node=name)

    def start_agents(self, connections: Mapping[str, JobConnection]) -> None:
        """Start the job's agent on each bound node. Repeating the command starts no second one."""
        for node, binding in self._allocations.bindings.items():
            agent_exit, connection = self._agent_exits.get(node), connections.get(binding.job)
            if connection and (not agent_exit or (agent_exit.done() and agent_exit.exception())):
                job = connection.registration
                folder = None if job.spec.own_machines else str(JobFolder(binding.job).nodes)
                command = msg.StartJobAgent(
                    binding=binding.id,
                    node=binding.node,
                    folder=folder,
                    controller=job.dial,
                    spec=job.spec,
                    code=job.code,
                )
                self._agent_exits[node] = self._call(node, command)

    def _call(self, node: str, command: msg.Command) -> Future[msg.Reply]:
        reply = self._pool.call(node, command)
        reply.add_done_callback(lambda done: done.exception() or self._on_change())
        return reply

    def supply_for(self, job: str, shortage: str | None) -> Supply:
        """Build the message that tells a job which nodes it has, has lost and must give back."""
        allocation, nodes = (
            self._allocations.holdings.get(job, TenantAllocation()),
            self._pool.state.nodes,
        )
        bindings = {
            binding.node: node
            for node, binding in self._allocations.bindings.items()
            if binding.job == job
        }
        recalls = {}
        for name, node in bindings.items():
            if notice := allocation.leaving.get(node):
                reason = f"goes back to the cluster: {notice.reason}"
                recalls[name] = notice.model_copy(update={"reason": reason})
            elif warning := nodes[node].warning:
                deadline = time.time() // 60 * 60 if warning.signalled else warning.deadline
                recalls[name] = ReclaimNotice(reason=warning.reason, deadline=deadline)
        return Supply(
            bindings=bindings,
            machines={name: nodes[node].machine or "" for name, node in bindings.items()},
            gone=dict(self._gone.get(job, {})),
            recalls=recalls,
            cleaning=job in self._last_job.values(),
            suspension=allocation.suspension,
            shortage=shortage or Supply().shortage,
        )
