"""The stored record of which tenant holds which pool node. It is written before it is acted on."""

from collections.abc import Collection

from pydantic import BaseModel, ConfigDict, Field

from regrow.core.common.model import Model
from regrow.core.scheduler.snapshot import SchedulingPlan


class ReclaimNotice(Model):
    """Tells a job to give nodes back by a deadline."""

    reason: str
    deadline: float | None = None


class Binding(Model):
    """Binds one node of a job to the pool node on which its agent runs."""

    id: str
    job: str
    node: str


class TenantAllocation(BaseModel):
    """The pool nodes granted to one job or claim, and those that it must give back."""

    nodes: list[str] = []  # in the order in which they were granted
    leaving: dict[str, ReclaimNotice] = {}
    suspension: ReclaimNotice | None = None


class Allocations(BaseModel):
    """Every grant and binding of a cluster, as stored in `book.json`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = 1
    epoch: int = 0  # the pool's run epoch, within which these node ids are valid
    holdings: dict[str, TenantAllocation] = {}  # by tenant
    bindings: dict[str, Binding] = Field(  # by pool node
        default={}, validation_alias="seats", serialization_alias="seats"
    )
    usage: dict[str, float] = {}

    def record_plan(self, plan: SchedulingPlan) -> None:
        """Record a plan's grants, revocations and suspensions. Safe to repeat."""
        for stop in plan.suspensions:
            notice = ReclaimNotice(reason=stop.reason, deadline=stop.deadline)
            self.holdings.setdefault(stop.tenant, TenantAllocation()).suspension = notice
        for cut in plan.revocations:
            notice = ReclaimNotice(reason=cut.reason, deadline=cut.deadline)
            self.holdings[cut.tenant].leaving |= dict.fromkeys(cut.nodes, notice)
        for grant in plan.grants:
            allocation = self.holdings.setdefault(grant.tenant, TenantAllocation())
            allocation.nodes += [node for node in grant.nodes if node not in allocation.nodes]

    def reclaim(self, tenant: str, node: str) -> None:
        """Remove a node from a tenant's allocation, if it is there."""
        if (allocation := self.holdings.get(tenant)) and node in allocation.nodes:
            allocation.nodes.remove(node)
            allocation.leaving.pop(node, None)

    def reclaim_unusable(self, usable: Collection[str]) -> None:
        """Reclaim nodes that are not usable, or are recalled and run no agent.

        The scheduler then owes the tenant another node for each.
        """
        for tenant, allocation in self.holdings.items():
            for node in list(allocation.nodes):
                recalled = allocation.suspension or node in allocation.leaving
                if node not in usable or (recalled and node not in self.bindings):
                    self.reclaim(tenant, node)

    def unbound(self, tenant: str) -> list[str]:
        """Return the tenant's nodes that run no agent yet and are not recalled."""
        allocation = self.holdings.get(tenant, TenantAllocation())
        recalled = allocation.nodes if allocation.suspension else allocation.leaving
        return [
            node for node in allocation.nodes if node not in self.bindings and node not in recalled
        ]

    def notice_for(self, node: str) -> ReclaimNotice | None:
        """Return the notice that recalls a bound node, if there is one."""
        allocation = self.holdings.get(self.bindings[node].job, TenantAllocation())
        return allocation.suspension or allocation.leaving.get(node)

    @property
    def in_use(self) -> set[str]:
        return {node for one in self.holdings.values() for node in one.nodes} | self.bindings.keys()
