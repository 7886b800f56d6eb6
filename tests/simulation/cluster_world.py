"""A shared cluster in numbers: it carries out the real scheduler's plans, and checks each."""

from collections import Counter
from dataclasses import replace
from itertools import count

from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.fair_share import advance
from regrow.core.scheduler.feasibility import CLAIM_PRIORITY
from regrow.core.scheduler.scheduler import plan
from regrow.core.scheduler.snapshot import ClusterSnapshot, Tenant, apply_plan


class World:
    def __init__(self, nodes, spares=0, **teams):
        teams = {name: {"quota": t} if isinstance(t, int) else t for name, t in teams.items()}
        self.cluster = ClusterSpec(name="shared", nodes=nodes, spares=spares, teams=teams)
        self._ids = (f"n{number}" for number in count())
        self._arrivals = count()
        self.state = ClusterSnapshot(self.cluster, 0.0, [], [])
        self.deadlines = {}
        self.history = []
        for _ in range(nodes + spares):
            self.repair()

    def __getitem__(self, name):
        return next(tenant for tenant in self.state.tenants if tenant.name == name)

    def change(self, **fields):
        self.state = replace(self.state, **fields)

    def update(self, name, **fields):
        tenants = self.state.tenants
        self.change(tenants=[replace(t, **fields) if t.name == name else t for t in tenants])

    def sizes(self):
        return {t.name: len(t.nodes) for t in self.state.tenants if t.nodes}

    def machines(self):
        state = self.state
        return [*state.idle, *state.returning, *(n for t in state.tenants for n in t.nodes)]

    def submit(self, name, sizes, team=None, priority=0, grace=60.0, claim=False):
        sizes = [sizes] if isinstance(sizes, int) else sizes
        tenant = Tenant(name, team, priority, next(self._arrivals), sizes, grace, claim=claim)
        self.change(tenants=[*self.state.tenants, tenant])

    def start(self, *args, **options):
        self.submit(*args, **options)
        self.settle()

    def claim(self, name, nodes, team=None, priority=CLAIM_PRIORITY):
        self.submit(name, nodes, team, priority, claim=True)

    def end(self, name):
        others = [tenant for tenant in self.state.tenants if tenant.name != name]
        self.change(tenants=others, idle=[*self.state.idle, *self[name].nodes])

    def fail(self, node):
        self._take(node)
        self.change(
            idle=[n for n in self.state.idle if n != node],
            returning=[n for n in self.state.returning if n != node],
        )

    def repair(self):
        if len(self.machines()) < self.cluster.nodes + self.cluster.spares:
            self.change(idle=[*self.state.idle, next(self._ids)])

    def leaving(self):
        return [n for t in self.state.tenants for n in t.nodes if n in t.leaving]

    def give_back(self, node, clean=True):
        self._take(node)
        self.change(returning=[*self.state.returning, node])
        if clean:
            self.clean(node)

    def clean(self, node):
        returning = [n for n in self.state.returning if n != node]
        self.change(returning=returning, idle=[*self.state.idle, node])

    def _take(self, node):
        for tenant in self.state.tenants:
            if node in tenant.nodes:
                nodes = tuple(n for n in tenant.nodes if n != node)
                self.update(tenant.name, nodes=nodes, leaving=tenant.leaving - {node})

    def wait(self, seconds):
        self.change(now=self.state.now + seconds, usage=advance(self.state, seconds))

    def step(self):
        for tenant in self.state.tenants:
            if tenant.suspending and not tenant.nodes:
                self.update(tenant.name, suspending=False)
        before, decided = self.state, plan(self.state)
        self.state = apply_plan(before, decided)
        for action in decided.revocations:
            self.deadlines |= dict.fromkeys(action.nodes, action.deadline)
        for action in decided.suspensions:
            nodes = set(self[action.tenant].nodes) - _named(before, action.tenant).leaving
            self.deadlines |= dict.fromkeys(nodes, action.deadline)
        check(before, decided, self.state)
        self.history += decided.moves
        return decided

    def settle(self):
        """Nodes come back one at a time, with a pass after each. Returns the last plan."""
        for _ in range(10 * self.cluster.nodes + 10):
            decided = self.step()
            if self.state.returning:
                self.clean(self.state.returning[0])
            elif leaving := self.leaving():
                self.give_back(leaving[0], clean=False)
            elif not decided.moves and not any(t.suspending for t in self.state.tenants):
                return decided
        raise AssertionError(f"it never comes to rest: {self.history[-10:]}")


def _named(snapshot, name):
    return next(tenant for tenant in snapshot.tenants if tenant.name == name)


def held_by_team(snapshot):
    held = Counter()
    for tenant in snapshot.tenants:
        held[tenant.team] += len(tenant.nodes)
    return held


def check(before, decided, after):
    _check_nodes(before, decided, after)
    _check_limits(decided, after)
    _check_sizes(before, decided, after)
    assert not plan(after).moves, "an unchanged snapshot causes further moves"
    waiting = {wait.tenant for wait in decided.waits if wait.lacks > 0}
    for tenant in after.tenants:
        short = len(tenant.nodes) - len(tenant.leaving) < tenant.sizes[-1]
        assert short == (tenant.name in waiting)


def _check_nodes(before, decided, after):
    held = [node for tenant in after.tenants for node in tenant.nodes]
    assert len(held) == len(set(held)), "a node is given twice"
    assert {node for grant in decided.grants for node in grant.nodes} <= set(before.idle)
    assert not decided.grants or len(held) <= after.cluster.nodes
    assert len({move.tenant for move in decided.moves}) == len(decided.moves)


def _check_limits(decided, after):
    cluster, held = after.cluster, held_by_team(after)
    for name in {_named(after, grant.tenant).team for grant in decided.grants}:
        team = cluster.team(name)
        assert team.may_borrow is None or held[name] <= team.quota + team.may_borrow
        kept = sum(max(0, t.quota - held[n]) for n, t in cluster.teams.items() if not t.lends)
        assert not team.lends or held.total() + kept <= cluster.nodes, "kept nodes are lent"
        claims = [t for t in after.tenants if t.claim and t.team == name]
        assert sum(len(claim.nodes) for claim in claims) <= team.quota


def _check_sizes(before, decided, after):
    def kept(tenant):
        return len(tenant.nodes) - len(tenant.leaving)

    for move in (*decided.grants, *decided.revocations):
        was, now = _named(before, move.tenant), _named(after, move.tenant)
        replaced = was.running and kept(was) < kept(now) < now.sizes[0]
        assert kept(now) in now.sizes or replaced, "a job is left at a size that it does not allow"
    for move in (*decided.suspensions, *decided.revocations):
        tenant = _named(before, move.tenant)
        assert not tenant.claim
        assert move.deadline == before.now + tenant.grace
