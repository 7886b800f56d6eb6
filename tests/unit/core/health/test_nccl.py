"""NCCL's settings and log, and who is blamed for a hung GPU or a dead link."""

from dataclasses import replace

import pytest

from regrow.core.common.adapters import OWN_LOOP
from regrow.core.config.spec import JobSpec
from regrow.core.data import sum_tree
from regrow.core.health import grading, hangs, nccl, nccl_links
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.protocol.vitals import RankVitals, WatchdogReport
from regrow.core.recovery import diagnosis
from simulation.scenario import Scenario

SPEC = JobSpec(name="job", command=["t.py"], nodes=8)
LOG = """\
host:7:7 [0] NCCL INFO NET/OFI Initializing aws-ofi-nccl {}
host:7:7 [0] NCCL INFO Using network {}
"""


def training(nodes, spares=0):
    return Scenario(nodes, spares).run_for(20).state


def test_nvls_is_off_unless_the_user_has_chosen_and_torch_never_ends_a_survivor():
    assert nccl.settings({})["NCCL_NVLS_ENABLE"] == "0"
    chosen = nccl.settings({"NCCL_NVLS_ENABLE": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    assert "NCCL_NVLS_ENABLE" not in chosen
    assert chosen["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"


@pytest.mark.parametrize(
    ("algorithms", "only_nvls"),
    [
        ("NVLS", True),
        ("nvls,NVLSTree", True),
        ("ring;allreduce:NVLSTree", True),
        ("^Ring,Tree,CollnetDirect,CollnetChain,PAT", True),
        ("NVLS,Ring", False),
        ("^NVLS", False),
        ("allreduce:^tree;", False),
        ("", False),
    ],
)
def test_nvls_stays_on_with_a_warning_where_nothing_else_is_allowed(algorithms, only_nvls):
    environment = {"NCCL_ALGO": algorithms}
    assert ("NCCL_NVLS_ENABLE" not in nccl.settings(environment)) == only_nvls
    assert (algorithms in (nccl.nvls_warning(environment) or "") and bool(algorithms)) == only_nvls


@pytest.mark.parametrize(
    ("network", "fabric", "environment", "result"),
    [
        ("Libfabric", "EFA", {}, "passed"),
        ("Socket", "EFA", {}, "failed"),
        ("Socket", "EFA", {"NCCL_IB_DISABLE": "1"}, "failed"),
        ("Socket", "EFA", {"NCCL_NET": "Socket"}, "passed"),
        ("Socket", "InfiniBand", {}, "failed"),
        ("Socket", "InfiniBand", {"NCCL_IB_DISABLE": "1"}, "passed"),
        ("Socket", None, {}, "passed"),
    ],
)
def test_a_silent_fall_back_to_sockets_fails_the_probe(network, fabric, environment, result):
    probe = grading.passed("nccl-network", "all-reduce")
    found = nccl.with_network(probe, LOG.format("1.18.0", network), fabric, environment)
    assert found.result == result
    assert ("NCCL_NET=Socket" if result == "failed" else f"through {network}") in found.detail


@pytest.mark.parametrize(
    ("version", "old"),
    [
        ("1.13.2-aws", True),
        ("1.17.3", True),
        ("1.18.0", False),
        ("2.0.1", False),
        ("git-6e", False),
    ],
)
def test_a_plugin_that_cannot_abort_is_doubted(version, old):
    assert [one.result for one in nccl.plugin_warnings(LOG.format(version, ""))] == [
        "doubtful"
    ] * old


def gpus(seconds, usual="in_collective", *, looping=True, **others):
    """`others` names the ranks whose GPUs are not in the usual state."""
    states = {rank: gpu for gpu, ranks in others.items() for rank in ranks}
    reports = [
        WatchdogReport(
            progress=0, looping=looping, gpu=gpu, waiting=gpu != "stalled", place="train.py:7"
        )
        for gpu in (states.get(rank, usual) for rank in range(8))
    ]
    times = dict.fromkeys(["stalled", "unmoved", "idle"], seconds)
    return [
        RankVitals(rank=rank, watchdog=watchdog, **times) for rank, watchdog in enumerate(reports)
    ]


@pytest.mark.parametrize(
    ("ranks", "step", "culprits"),
    [
        (gpus(9, stalled=[5]), 0.1, None),
        (gpus(11, stalled=[5]), 0.1, [5]),
        (gpus(11, stalled=[5], looping=False), 0, [5]),
        (gpus(11, None, stalled=[5]), 0.1, [5]),  # the others wait over gloo
        (gpus(39, stalled=[5]), 20, None),
        (gpus(41, stalled=[5]), 20, [5]),
        (gpus(11, stalled=[2, 5]), 0.1, []),
        (gpus(9), 0.1, None),
        (gpus(11), 0.1, []),
        (gpus(11, looping=False), 0, []),
        (gpus(11, "finished", in_collective=[5]), 0.1, []),
        (gpus(299, "finished", in_collective=[5], looping=False), 0, None),  # state is on its way
        (gpus(299, None, in_collective=[5]), 0.1, None),  # the others may be at work inside torch
        (gpus(299, "queued"), 0.1, None),  # with no timing, any of them may be working
        (gpus(0.5, failed=[5]), 20, None),
        (gpus(1.5, failed=[5]), 20, []),  # the rank that is told of an error is only a neighbour
    ],
)
def test_which_gpu_hangs(ranks, step, culprits):
    found = hangs.judge(training(8), SPEC, ranks, step)
    assert (found and found.ranks) == culprits
    assert not found or (found.gpu, found.place) == (True, "")


@pytest.mark.parametrize("step", [0.01, 1, 5, 6, 7, 10, 60])
def test_the_timeout_and_the_probes_fit_in_30_seconds_or_5_steps(step):
    state, to_start_them = training(8), 5
    timeout = max(30, 5 * step) - to_start_them - nccl_links.PROBE_SECONDS
    assert hangs.judge(state, SPEC, gpus(timeout), step)


def ended_by(state, *signs, now=0.0):
    for event in (*signs, ev.GenerationEnded(generation=state.generation.number, reason="")):
        state = apply(state, event.model_copy(update={"time": now}))
    return state


def stuck(state):
    number, node = state.generation.number, state.members[0]
    sign = ev.WorkerFailed(generation=number, node=node, rank=0, how="hang", error="", gpu=True)
    return ended_by(state, sign)


def probed(state, broken=(), inside=(), unable=(), earlier=None):
    """Nodes by their place in the ring. `broken` has single ones, or the two ends of a path."""
    ring = nccl_links.ring_of(state)

    def result(node, peer):
        ends = {ring.index(node), ring.index(peer)}
        if ring.index(node) in unable:
            return grading.doubtful(peer, "out of memory")
        cut = any(one in ends or one == ends for one in [*broken, *unable])
        return (grading.failed if cut else grading.passed)(peer, "")

    results = {
        node: {peer: result(node, peer) for peer in peers}
        for node, peers in nccl_links.neighbours(ring).items()
    }
    for at, node in enumerate(ring):
        own = grading.failed if at in inside else grading.passed
        results[node][nccl_links.OWN_GPUS] = own(nccl_links.OWN_GPUS, "")
    events = nccl_links.judge(state, results, {"same": results, "sound": {}}.get(earlier))
    return [ring.index(one.node) if one.kind == "node_lost" else one.kind for one in events]


@pytest.mark.parametrize(
    ("nodes", "spares", "faults", "found"),
    [
        (8, 0, {}, ["links_probed"]),
        (8, 0, {"broken": [0]}, [0]),
        (8, 0, {"broken": [2, 4]}, [2, 4]),  # and not the one between them
        (8, 0, {"broken": [2, 3]}, [2, 3]),
        (8, 0, {"broken": [{2, 3}]}, []),
        (8, 0, {"broken": [{2, 3}], "earlier": "same"}, [3]),
        (8, 0, {"broken": [{2, 3}], "earlier": "sound"}, ["links_probed"]),
        (8, 0, {"broken": range(8)}, ["links_probed"]),
        (8, 0, {"inside": [6]}, [6]),
        (8, 0, {"inside": range(8)}, ["links_probed"]),
        (8, 0, {"unable": [3]}, ["links_probed"]),
        (3, 0, {"broken": [1]}, [1]),
        (2, 1, {"broken": [0]}, [0]),
        (2, 1, {"broken": [2]}, ["links_probed"]),  # the spare had no part in the hang
        (2, 0, {"broken": [0]}, ["witness_wanted"]),
        (1, 0, {"inside": [0]}, [0]),
    ],
)
def test_whom_the_probes_blame(nodes, spares, faults, found):
    assert probed(stuck(training(nodes, spares)), **faults) == found


def test_two_nodes_wait_for_a_third_only_if_one_is_coming():
    state = apply(stuck(training(2)), ev.WitnessWanted(reason=""))
    state = apply(state, ev.NodeRequested(node="third", reason=""))
    assert probed(state, broken=[0]) == []
    state = apply(state, ev.NodeDelayed(node="third", reason="no capacity"))
    assert probed(state, broken=[0]) == ["links_probed"]


def test_nodes_are_not_given_up_one_after_another_with_no_step_between():
    lost = ev.NodeLost(node="gone", how="isolated", cause="partition", reason="")
    state = stuck(training(8))
    state = state.with_parts(replace(state.health, evicted=(lost, lost)))
    assert probed(state, broken=[0]) == ["links_probed"]
    for age, found in [(60, ["links_probed"]), (7200, [0])]:  # a script that reports no steps
        own_loop = replace(
            state,
            adapter=OWN_LOOP,
            health=replace(state.health, eviction_history=((-age, "partition"),) * 2),
        )
        assert probed(own_loop, broken=[0]) == found


def test_the_job_is_blamed_only_after_the_probes_and_not_for_the_abort_s_garbage():
    state = stuck(training(8))
    facts = {"generation": state.generation.number, "node": state.members[3], "rank": 3}
    state = apply(state, ev.WorkerFailed(how="error", error="ValueError: NaN", **facts))
    assert diagnosis.diagnose(state, SPEC, now=1e9) is None
    hung = apply(state, ev.WorkerFailed(how="hang", error="", gpu=True, ranks=[3], **facts))
    assert diagnosis.diagnose(hung, SPEC, now=0).node == state.members[3]
    state = apply(state, ev.LinksProbed(generation=state.generation.number, reason=""))
    verdict = diagnosis.diagnose(state, SPEC, now=0)
    assert (verdict.cause, verdict.node, verdict.counted) == ("hang", None, True)


@pytest.mark.parametrize(("then", "counted"), [(-1, False), (1, True)])
def test_a_kernel_that_hangs_on_a_second_node_with_no_step_between_is_the_job_s(then, counted):
    state = training(8)
    sign = hangs.judge(state, SPEC, gpus(11, stalled=[5]), 0.1)
    state = ended_by(state, sign, now=100)
    earlier = sign.model_copy(
        update={"node": "other", "time": state.incidents.current.began + then}
    )
    assert (
        diagnosis.diagnose(
            replace(state, health=replace(state.health, hangs=(earlier,))), SPEC, now=100
        ).counted
        == counted
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 8, 24, 256])
@pytest.mark.parametrize("count", [1, 5, 8, 24, 100, 768])
def test_the_tree_s_levels_make_the_same_additions_in_few_rounds(count, ranks):
    span = range(count)
    spans = [
        one
        for rank in range(ranks)
        for one in sum_tree.subtrees(span, sum_tree.share(count, rank, ranks))
    ]
    sums, levels = list(spans), sum_tree.levels(span, spans)
    for lefts, rights in levels:
        assert len({*lefts, *rights}) == 2 * len(lefts)
        for left, right in zip(lefts, rights, strict=True):
            sums[left] = (sums[left], sums[right])
    assert sums[0] == sum_tree.finish(span, {one: one for one in spans}, lambda *both: both)
    assert len(levels) <= (count - 1).bit_length()
