"""Any cluster, through any sequence of events. `World.step` checks the limits after every pass."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from regrow.core.scheduler.feasibility import CLAIM_PRIORITY, rejections
from regrow.core.scheduler.snapshot import Grant
from simulation.cluster_world import World, held_by_team

EXAMPLES = settings(max_examples=60, suppress_health_check=list(HealthCheck))
TEAMS = ["a", "b", "c"]
NUMBER = st.integers(0, 30)
TEAM = st.one_of(
    st.fixed_dictionaries(
        {"quota": st.integers(0, 4), "weight": st.integers(1, 3)},
        optional={"borrow_limit": st.integers(0, 4)},
    ),
    st.fixed_dictionaries(
        {
            "quota": st.integers(1, 4),
            "sharing": st.sampled_from(["lend_and_borrow", "lend", "dont_lend"]),
        }
    ),
)
CLUSTER = st.tuples(st.tuples(TEAM, TEAM, TEAM), st.integers(0, 2), st.integers(0, 2))
JOB = st.tuples(
    st.sampled_from([[1], [2], [3], [5], [1, 2, 3, 4, 5, 6], [2, 4, 8], [1, 4], [2, 3]]),
    st.sampled_from([*TEAMS, None]),
    st.integers(0, 2),
    st.sampled_from([10.0, 60.0, 600.0]),
)
KINDS = ["submit"] * 5 + ["give_back"] * 2
KINDS += ["claim", "end", "fail", "repair", "clean", "want", "wait", "settle"]
EVENTS = st.lists(
    st.tuples(st.sampled_from(KINDS), NUMBER, JOB, st.booleans()), min_size=12, max_size=40
)


def build(cluster):
    teams, unassigned, spares = cluster
    nodes = max(1, sum(team["quota"] for team in teams) + unassigned)
    return World(nodes, spares, **dict(zip(TEAMS, teams, strict=True)))


def fits(world, team, size, claim=False):
    return not rejections(world.cluster, team=team, priority=0, smallest=size, claim=claim)


def happen(world, name, kind, number, job):
    sizes, team, priority, _ = job
    state = world.state
    jobs = [tenant.name for tenant in state.tenants if not tenant.claim]
    choices, action = {
        "end": ([tenant.name for tenant in state.tenants], world.end),
        "fail": (world.machines(), world.fail),
        "give_back": (world.leaving(), lambda node: world.give_back(node, clean=number % 2)),
        "clean": (state.returning, world.clean),
        "want": (jobs, lambda job: world.update(job, sizes=_wanting(world[job], number))),
        "wait": ([60, 3600, 100_000], world.wait),
    }.get(kind, ([], None))
    if choices:
        action(choices[number % len(choices)])
    elif kind == "submit" and fits(world, team, sizes[0]):
        world.submit(name, *job)
    elif kind == "claim" and fits(world, team, sizes[0], claim=True):
        world.claim(name, sizes[0], team, CLAIM_PRIORITY if number % 2 else priority)
    elif kind in ("repair", "settle"):
        getattr(world, kind)()


def _wanting(tenant, number):
    return list(range(tenant.sizes[0], tenant.sizes[0] + 1 + number % 4))


def after(cluster, events):
    world = build(cluster)
    for index, (kind, number, job, then_plan) in enumerate(events):
        happen(world, f"t{index}", kind, number, job)
        if then_plan:
            world.step()
    return world


def heal(world):
    for _ in range(world.cluster.nodes + world.cluster.spares):
        world.repair()
    world.settle()


@EXAMPLES
@given(CLUSTER, EVENTS)
def test_it_comes_to_rest_and_time_alone_takes_no_node_away(cluster, events):
    world = after(cluster, events)
    world.step()
    world.history.clear()
    world.settle()
    assert all(isinstance(move, Grant) for move in world.history)
    for seconds in (60, 3600, 200_000):
        world.wait(seconds)
        assert not world.step().moves


@EXAMPLES
@given(CLUSTER, EVENTS)
def test_at_rest_every_job_has_its_minimum_and_no_owner_waits(cluster, events):
    world = after(cluster, events)
    heal(world)
    held = held_by_team(world.state)
    for tenant in world.state.tenants:
        has = len(tenant.nodes)
        assert has >= tenant.sizes[0] if tenant.running else not has
        if larger := [size for size in tenant.sizes if size > has]:
            assert held[tenant.team] + larger[0] - has > world.cluster.team(tenant.team).quota


@EXAMPLES
@given(CLUSTER, EVENTS, st.lists(JOB, max_size=4), NUMBER)
def test_an_owner_has_its_nodes_within_the_grace_of_those_who_give_them(
    cluster, events, rivals, number
):
    world = after(cluster, events)
    heal(world)
    team = TEAMS[number % 3]
    size = world.cluster.team(team).quota
    if not size:
        return
    for tenant in world.state.tenants:
        if tenant.team == team:
            world.end(tenant.name)
    world.settle()
    world.submit("owner", 1 + number % size, team, priority=-1)
    first = world.step()
    due = max((m.deadline for m in (*first.revocations, *first.suspensions)), default=0)
    for index, (sizes, other, priority, grace) in enumerate(rivals):
        if other != team and fits(world, other, sizes[0]):
            world.submit(f"rival{index}", sizes, other, priority, grace)
            world.step()
    for node in sorted(world.leaving(), key=world.deadlines.get):
        if world.deadlines[node] <= due:
            world.give_back(node)
            world.step()
    assert world.sizes()["owner"] == 1 + number % size


@EXAMPLES
@given(CLUSTER, EVENTS, NUMBER)
def test_a_spare_replaces_a_lost_node_at_once_and_disturbs_nobody(cluster, events, number):
    world = after((*cluster[:2], 1), events)
    heal(world)
    sizes = world.sizes()
    jobs = [tenant for tenant in world.state.tenants if len(tenant.nodes) in tenant.sizes]
    if jobs:
        hit = jobs[number % len(jobs)]
        world.fail(hit.nodes[0])
        assert [move.tenant for move in world.step().moves] == [hit.name]
    assert world.sizes() == sizes


@settings(EXAMPLES, max_examples=40)
@given(CLUSTER, JOB, st.lists(st.tuples(JOB, st.integers(1, 4)), min_size=1, max_size=4))
def test_no_stream_of_borrowers_starves_a_large_job(cluster, large, stream):
    """The stream has the large job's priority, and leaves enough outside its owners' quotas."""
    teams = tuple(team | {"quota": 0, "sharing": "lend_and_borrow"} for team in cluster[0])
    world = build((teams, 6, 0))
    team = large[1] or "a"
    size = max(size for size in range(7) if fits(world, team, size))
    ends = {}
    for tick in range(60):
        if tick == 3 and size:
            world.submit("large", size, team)
        for index, ((sizes, other, *_), ticks) in enumerate(stream):
            if other and fits(world, other, sizes[0]) and len(ends) < 8:
                world.submit(f"t{tick}-{index}", sizes, other)
                ends[f"t{tick}-{index}"] = ticks
        world.settle()
        if "large" in world.sizes() or not size:
            return
        world.wait(3 * 3600)
        for name in world.sizes():
            ends[name] -= 1
            if not ends[name]:
                world.end(name)
                del ends[name]
    raise AssertionError("the large job never started")
