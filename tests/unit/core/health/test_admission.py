"""Who is paired with whom, and what a check decides."""

import pytest

from regrow.core.common.text import Redactor
from regrow.core.config import job_file
from regrow.core.config.spec import JobSpec
from regrow.core.health import admission, grading
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.recovery import node_pool

REMOTE = {"kind": "hyperpod", "cluster": "a", "stack": "a"}
FAST, SLOW = 1e9, 1e7


class CheckedNodes:
    """Nodes that have joined, and are checked in rounds of one second."""

    def __init__(self, names, provider="local", **checks):
        fields = {"provider": provider, "health": {"checks": checks}}
        self.spec = JobSpec(name="job", command=["t.py"], **fields)
        self.state, self.now, self.rounds, self.reasons = JobState(), 0.0, [], {}
        self.join(names)

    def record(self, event):
        self.state = apply(self.state, event.model_copy(update={"time": self.now}))

    def join(self, names):
        for node in names:
            if node not in self.state.nodes:
                self.record(ev.NodeRequested(node=node, reason=""))
            self.record(ev.NodeJoined(node=node, host="", pid=1))

    def settle(self, find=lambda node, peer: {}):
        while admission.pairs_to_check(self.state):
            self.now += 1
            assert self.now < 1000
            if pairs := admission.pairs_due(self.state, (), self.now):
                self.rounds.append(pairs)
                nodes = [node for pair in pairs for node in set(pair)]
                assert len(nodes) == len(set(nodes))
            for node, peer in {one for pair in pairs for one in (tuple(pair), pair[::-1])}:
                if self.state.nodes[node].status == "joined":
                    found = {"probes": [link(FAST)], "platform": "torch"} | find(node, peer)
                    self.record(ev.NodeChecked(node=node, peer=peer, **found))
            while verdict := admission.judge_checks(self.state, self.spec):
                self.reasons[verdict.node] = verdict.reason
                self.record(verdict)
        return self

    @property
    def lost(self):
        return {
            node.id: node_pool.repair_for(self.spec, node) for node in self.state.nodes_with("lost")
        }


def link(rate, name="collective"):
    return ev.Probe(name=name, passed=True, detail="all-reduce", bandwidth=rate)


def slow_with(bad):
    return lambda node, peer: {"probes": [link(SLOW if {node, peer} & set(bad) else FAST)]}


@pytest.mark.parametrize("bad", "abcdef")
@pytest.mark.parametrize("rule", [{"provider": REMOTE}, {"min_bandwidth": "100MB/s"}])
def test_two_rounds_isolate_one_slow_node_and_admit_its_partner(bad, rule):
    nodes = CheckedNodes("abcdef", **rule).settle(slow_with(bad))
    assert nodes.lost == {bad: "release"}
    assert len(nodes.rounds) == 2
    assert {frozenset(pair) for pair in nodes.rounds[0]}.isdisjoint(map(frozenset, nodes.rounds[1]))
    assert "10 MB/s is under" in nodes.reasons[bad]


@pytest.mark.parametrize(("names", "bad"), [("abc", "a"), ("abcd", "ac"), ("abcde", "e")])
def test_healthy_nodes_get_in_where_few_peers_are_proven(names, bad):
    nodes = CheckedNodes(names, min_bandwidth="100MB/s").settle(slow_with(bad))
    assert set(nodes.lost) == set(bad)


def test_a_lone_bad_pair_is_not_let_in_over_loopback():
    assert set(CheckedNodes("ab", min_bandwidth="100MB/s").settle(slow_with("a")).lost) == {
        "a",
        "b",
    }


def test_a_late_node_is_held_against_the_admitted_on_remote_providers_only():
    for provider, lost in [(REMOTE, {"e"}), ("local", set())]:
        nodes = CheckedNodes("abcd", provider).settle()
        nodes.join("e")
        assert set(nodes.settle(slow_with("e")).lost) == lost
        assert len({pairs[0].peer for pairs in nodes.rounds[1:]}) == len(nodes.rounds) - 1


def test_on_remote_gpus_the_floor_is_for_nccl_which_spares_a_node_that_trains():
    def find(node, peer):
        return {
            "gpus": 8,
            "probes": [link(SLOW), link(SLOW if "d" in (node, peer) else FAST, "nccl")],
        }

    nodes = CheckedNodes("abcd", REMOTE, min_bandwidth="100MB/s").settle(find)
    assert set(nodes.lost) == {"d"}
    nodes.record(ev.NodesPlaced(members=["a"], reason=""))
    tried = [
        admission.tries_nccl(nodes.state, nodes.spec, admission.NodePair("c", p)) for p in "abc"
    ]
    assert tried == [False, True, False]


@pytest.mark.parametrize(
    ("name", "failures", "lost"),
    [("mine", 1, {}), ("mine", 2, {"a": "release"}), ("dcgm", 1, {"a": "replace"})],
)
def test_a_user_s_probe_must_fail_twice(name, failures, lost):
    results = iter([{"probes": [grading.failed(name, "bad")]}] * failures)
    assert CheckedNodes("a").settle(lambda *_: next(results, {})).lost == lost


@pytest.mark.parametrize("name", ["mine", "dcgm", "aws-ofi-nccl"])
def test_a_doubtful_extra_probe_admits_the_node_and_is_mentioned(name):
    nodes = CheckedNodes("a").settle(lambda *_: {"probes": [grading.doubtful(name, "hung")]})
    assert (nodes.lost, len(nodes.rounds)) == ({}, 1)
    assert f"doubtful ({name}: hung)" in nodes.reasons["a"]


@pytest.mark.parametrize("name", ["nccl", "nccl-local", "nccl-network"])
@pytest.mark.parametrize("result", [grading.doubtful, grading.failed])
@pytest.mark.parametrize(("times", "lost"), [(1, {}), (1000, {"b": "release"})])
def test_a_replacement_is_refused_if_nccl_hangs_or_fails_again(name, result, times, lost):
    nodes = CheckedNodes("a", REMOTE).settle()
    nodes.record(ev.NodesPlaced(members=["a"], reason=""))
    nodes.join("b")
    results = iter([{"probes": [link(FAST), result(name, "no answer")]}] * times)
    assert nodes.settle(lambda *_: next(results, {})).lost == lost
    assert len(nodes.rounds) > 2


def test_an_old_plugin_is_warned_of_once():
    nodes, probes = (
        CheckedNodes("ab"),
        [grading.doubtful("aws-ofi-nccl", "release 1.13.2 can crash")],
    )
    first, second = (ev.NodeChecked(node=node, peer=node, probes=probes) for node in "ab")
    assert "on a: release 1.13.2" in admission.plugin_warning(nodes.state, first).reason
    nodes.record(first)
    assert admission.plugin_warning(nodes.state, second) is None


UNCLEAR = [{"probes": [grading.doubtful("compute", "hung")], "platform": ""}, {"gpus": 0}]


@pytest.mark.parametrize("unclear", UNCLEAR)
@pytest.mark.parametrize(("until", "lost"), [(85, {}), (1000, {"a": "release"})])
def test_a_node_with_no_answer_or_no_gpu_gets_90_seconds(unclear, until, lost):
    nodes = CheckedNodes("ab", REMOTE)
    nodes.settle(lambda node, _: unclear if node == "a" and nodes.now < until else {"gpus": 8})
    assert (nodes.lost, nodes.state.membership.gpus_per_node) == (lost, 8)
    assert nodes.state.nodes["b"].since == 1
    assert len(nodes.rounds) == 8


@pytest.mark.parametrize("unclear", UNCLEAR)
@pytest.mark.parametrize("rebooted", [False, True])
def test_a_doubtful_check_does_not_lose_a_node_that_has_passed_since_it_booted(unclear, rebooted):
    nodes = CheckedNodes("ab", REMOTE).settle(lambda *_: {"gpus": 8})
    if rebooted:
        nodes.record(ev.NodeRebooted(node="a"))
    nodes.join("a")
    assert nodes.settle(lambda *_: unclear).lost == ({"a": "release"} if rebooted else {})
    assert (nodes.state.membership.platform, nodes.state.membership.gpus_per_node) == ("torch", 8)


def test_a_first_node_that_lacks_a_gpu_does_not_set_the_standard():
    nodes = CheckedNodes("abcd").settle(lambda node, _: {"gpus": 7 if node == "a" else 8})
    assert set(nodes.lost) == {"a"}
    assert nodes.reasons["a"] == "has 7 GPUs where the others have 8"


@pytest.mark.parametrize(
    ("seen", "expected", "fitted", "result"),
    [
        (8, 8, True, "passed"),
        (7, 8, True, "failed"),
        (0, 8, False, "doubtful"),
        (0, None, True, "doubtful"),
        (0, 0, True, "passed"),
        (0, None, False, "passed"),
    ],
)
def test_the_count_of_gpus(seen, expected, fitted, result):
    assert grading.of_gpus(seen, expected, fitted=fitted).result == result


TRACEBACK = 'Traceback (most recent call last):\n  File "p.py", line 1, in <module>\n    f()\n'


@pytest.mark.parametrize(
    ("code", "output", "result"),
    [
        (0, "", "passed"),
        (1, "", "failed"),
        (1, "Error: the mount is gone\n", "failed"),
        (1, f"{TRACEBACK}KeyError: 'x'\n", "doubtful"),
        (1, f"{TRACEBACK}AssertionError\n", "doubtful"),
        (1, f"{TRACEBACK}torch.AcceleratorError: CUDA error\nadvice\n\nmore advice\n", "doubtful"),
        (1, '  File "p.py", line 1\n    (\n    ^\nSyntaxError: not closed\n', "doubtful"),
        (1, f"{TRACEBACK}OSError: once\n" + "went on\n" * 20, "failed"),
        (2, "", "doubtful"),
        (-9, "", "doubtful"),
    ],
)
def test_what_a_command_s_exit_means(code, output, result):
    assert grading.of_exit("mine", code, output).result == result


def test_output_is_redacted_before_it_is_cut_and_cannot_drive_a_terminal():
    secret = "Z" * 20
    for padding in range(170, 210):
        probe = grading.of_exit("mine", 1, f"{secret[:9]}\x1b[0m{secret[9:]}{'.' * padding}\a")
        shown = grading.for_display(probe, Redactor([secret])).detail
        assert "Z" not in shown
        assert shown.isprintable()


def load(checks):
    text = f"{{name: j, command: [t.py], health: {{checks: {checks}}}}}"
    return job_file.check_spec(job_file.parse_yaml(text, "job.yaml"))


@pytest.mark.parametrize(
    ("checks", "problem"),
    [
        ("{stres: 1}", "health.checks.stres: unknown key. Did you mean `stress`?"),
        ("{dcgm_level: 5}", "dcgm_level: '5' must be less than or equal to 4"),
        ("{gpus: -1}", "gpus: '-1' must be greater than or equal to 0"),
        ("{min_bandwidth: 10Gb}", "'10Gb' must be a positive rate"),
        ("{probes: [{name: a}]}", "probes.0.command: is required"),
        ("{probes: [{name: a, command: b, timeot: 1}]}", "Did you mean `timeout`?"),
        ("{probes: [{name: a, command: 'b | c'}]}", "no shell runs it"),
        ("{probes: [{name: disk, command: b}]}", "one of Regrow's own probes"),
        ("{probes: [{name: a, command: b}, {name: a, command: c}]}", "two probes named 'a'"),
    ],
)
def test_a_mistake_in_the_section_is_explained(checks, problem):
    [said] = load(checks)[1]
    assert problem in said


def test_the_section_s_units_and_defaults():
    spec, _ = load("{min_bandwidth: 8Gbit/s, stress: ~, probes: [{name: a, command: b c}]}")
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec
    checks = spec.health.checks
    assert (checks.min_bandwidth, checks.probes[0].command) == (1e9, ["b", "c"])
    nodes = [(True, 8), (True, 0), (False, 8)]
    assert [checks.stress_seconds(dedicated=d, gpus=g) for d, g in nodes] == [5, 0.1, 0.1]
    assert [checks.diag_level(dedicated=d, installed=bool(g)) for d, g in nodes] == [1, 0, 0]
