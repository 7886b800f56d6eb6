"""Single decisions, each from a short history."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regrow.core.checkpoint import layout, peer_transfer
from regrow.core.common.text import Redactor, printable
from regrow.core.config.spec import CheckpointSpec, JobSpec
from regrow.core.health import admission, provider_status
from regrow.core.job import events as ev
from regrow.core.job.fold import apply, fold
from regrow.core.job.narrate import narrate
from regrow.core.protocol import failure_reports
from regrow.core.recovery import decisions as recovery_decisions
from regrow.core.recovery import node_pool
from simulation.scenario import Scenario
from simulation.workers import VICTIM

SPEC = JobSpec(name="job", command=["t.py"], nodes=2, spares=1)


@pytest.fixture(scope="module")
def training():
    """Two nodes train in generation 1, and one is spare."""
    return Scenario(2, 1).run_for(20).state


def failed(state, rank, how="error", error="ValueError: bad", generation=1, time=100.0):
    node = state.members[rank]
    return ev.WorkerFailed(
        time=time, generation=generation, node=node, rank=rank, how=how, error=error, step=9
    )


def decisions(state, *events, now):
    """Everything that is decided at `now`, after these events."""
    made = []
    for event in events:
        state = apply(state, event)
    while event := recovery_decisions.decide(state, SPEC, now):
        made.append(event)
        state = apply(state, event)
    return {event.kind: event for event in made}


def test_a_victim_that_reports_first_is_not_blamed(training):
    victim = failed(training, 0, error=VICTIM)
    assert "diagnosed" not in decisions(training, victim, now=103)
    found = decisions(training, victim, failed(training, 1), now=101)["diagnosed"]
    assert (found.cause, found.rank, found.node) == ("script_error", 1, None)


def test_late_word_of_an_older_save_leaves_the_newest_checkpoint(training):
    start, now = training.generation.restored.step, training.generation.began + 1
    newest = ev.CheckpointSaved(time=now, step=start + 100, path="", seconds=0)
    late = ev.CheckpointSaved(time=now + 1, step=start, path="", seconds=0)
    assert apply(apply(training, newest), late).progress.checkpoint == newest


def test_nodes_may_be_lost_between_their_first_placing_and_its_start():
    spec = JobSpec(name="job", command=["t.py"], nodes=2, elastic={"min_nodes": 1, "max_nodes": 2})
    journal = Scenario(2).run_for(10).events
    placed = fold(journal[: [event.kind for event in journal].index("generation_started")])
    kept, lost = placed.members
    state = apply(placed, ev.NodeLost(node=lost, how="gone", reason=""))
    assert recovery_decisions.decide(state, spec, 100).members == [kept]


def test_a_lost_member_s_replacement_and_release_wait_for_the_recovery(training):
    member, spare = training.members[0], training.free_nodes()[0].id
    faulted = apply(training, ev.NodeLost(node=member, how="link_dropped", reason=""))
    assert (node_pool.requests(faulted, SPEC, 0), node_pool.to_release(faulted)) == ([], [])
    calm = apply(training, ev.NodeLost(node=spare, how="link_dropped", reason=""))
    assert (len(node_pool.requests(calm, SPEC, 0)), node_pool.to_release(calm)) == (1, [spare])


def test_a_node_that_waits_for_capacity_is_timed_from_its_launch(training):
    asked = apply(training, ev.NodeRequested(node="new", reason=""))
    delayed = apply(asked, ev.NodeDelayed(node="new", reason="no capacity"))
    launched = apply(delayed, ev.NodeLaunched(time=5000, node="new", machine="i-1"))
    overdue = [
        bool(node_pool.overdue(state, SPEC, 5001, {})) for state in (asked, delayed, launched)
    ]
    assert overdue == [True, False, False]
    assert node_pool.overdue(launched, SPEC, 6000, {})


def test_a_warned_node_that_makes_progress_stays_until_a_spare_is_ready(training):
    member, spare = training.members[0], training.free_nodes()[0].id
    warned = apply(
        training,
        provider_status.event_for_finding(
            training, provider_status.NodeFinding(member, "replace", "is bad"), 0
        ),
    )
    assert recovery_decisions.decide(warned, SPEC, 0).kind == "resize_planned"
    assert len(node_pool.requests(warned, SPEC, 0)) == 1
    assert (
        provider_status.event_for_finding(
            warned, provider_status.NodeFinding(member, "reboot", "is bad"), 0
        )
        is None
    )
    alone = apply(warned, ev.NodeLost(node=spare, how="gone", reason=""))
    assert recovery_decisions.decide(alone, SPEC, 0) is None


def test_a_check_that_still_fails_well_after_a_reboot_has_the_node_replaced(training):
    node = training.free_nodes()[0].id
    back = apply(
        apply(training, ev.NodeRebooted(node=node)), ev.NodeJoined(node=node, host="", pid=1)
    )
    finding = provider_status.NodeFinding(node, "reboot", "fails a check")
    assert provider_status.event_for_finding(back, finding, 60) is None
    assert provider_status.event_for_finding(back, finding, 3600).repair == "replace"


def test_a_node_that_is_back_before_its_reboot_is_recorded_is_not_awaited(training):
    node = training.free_nodes()[0]
    lost = ev.NodeLost(node=node.id, how="silent", reason="")
    away = apply(training, lost)
    back = apply(away, ev.NodeJoined(node=node.id, host="", pid=1, life="after the reboot"))
    assert node_pool.rebooted(away, node.id, node.incarnation) == ev.NodeRebooted(node=node.id)
    assert node_pool.rebooted(back, node.id, node.incarnation) is None
    assert node_pool.rebooted(apply(back, lost), node.id, node.incarnation) is None


ON_AWS = JobSpec(
    **SPEC.model_dump() | {"provider": {"kind": "hyperpod", "cluster": "a", "stack": "a"}}
)


def test_nodes_that_all_fall_silent_are_given_time(training):
    everyone = dict.fromkeys(training.nodes, 10.0)
    assert node_pool.is_blackout(SPEC, everyone)
    assert not node_pool.is_blackout(ON_AWS, everyone | {"node-1": 0.4})
    assert node_pool.is_blackout(ON_AWS, everyone)
    assert not node_pool.overdue(
        training, ON_AWS, 100, everyone | {"node-1": 0.4}, last_blackout=95
    )
    assert len(node_pool.overdue(training, ON_AWS, 100, everyone, last_blackout=30)) == 3
    assert not node_pool.is_blackout(SPEC, dict.fromkeys(everyone, SPEC.recovery.orphan_timeout))


@pytest.mark.parametrize(("probe", "repair"), [("compute", "replace"), ("s3", "release")])
def test_a_machine_is_not_replaced_for_a_mistake_in_the_job(training, probe, repair):
    probes = [ev.Probe(name=probe, passed=False, detail="")]
    state = apply(training, ev.NodeJoined(node="node-1", host="", pid=1))
    state = apply(state, ev.NodeChecked(node="node-1", peer="", probes=probes))
    state = apply(state, admission.judge_checks(state, SPEC))
    assert node_pool.repair_for(ON_AWS, state.nodes["node-1"]) == repair


def test_a_job_stops_buying_machines_that_cannot_join(training):
    state = apply(replace(training, phase="placing"), ev.SaveRequested(reason=""))
    for node in (training.free_nodes()[0].id, training.members[0]):
        state = apply(state, ev.NodeLost(node=node, how="gone", reason=""))
    kinds = []
    for node in "abcdef":
        state = apply(state, ev.NodeRequested(node=node, reason=""))
        state = apply(state, ev.NodeLost(node=node, how="never_joined", reason="failed"))
        kinds.append(recovery_decisions.decide(state, ON_AWS, 0).kind)
    assert kinds == ["waiting"] * 5 + ["stop_requested"]
    assert recovery_decisions.decide(state, SPEC, 0).kind == "waiting"


def test_an_error_that_a_lost_node_explains_is_not_counted(training):
    lost = ev.NodeLost(time=100.1, node=training.members[1], how="link_dropped", reason="left")
    assert "diagnosed" not in decisions(training, failed(training, 0), now=100.1)
    made = decisions(training, failed(training, 0), lost, now=100.1)
    assert (made["diagnosed"].cause, made["diagnosed"].counted) == ("node_lost", False)
    assert made["nodes_placed"].members == [training.members[0], training.free_nodes()[0].id]


def test_a_signal_from_the_last_generation_does_not_count(training):
    assert decisions(training, failed(training, 0, "signal", generation=0), now=200) == {}


@pytest.mark.parametrize(
    ("code", "out_of_memory", "cause", "counted"),
    [
        (-9, False, "worker_killed", False),
        (137, False, "worker_killed", False),
        (-9, True, "out_of_memory", True),
        (-11, False, "script_error", True),
        (1, True, "script_error", True),
    ],
)
def test_only_the_job_s_own_crashes_count(training, code, out_of_memory, cause, counted):
    report = failure_reports.from_exit(code, 1, "", memory_ran_out=out_of_memory)
    found = decisions(training, failed(training, 0, report.how, report.error), now=200)["diagnosed"]
    assert (found.cause, found.counted) == (cause, counted)


@pytest.mark.parametrize(("load_seconds", "moves"), [(0.1, False), (30, True)])
def test_a_killed_worker_moves_to_the_spare_only_if_loading_is_slow(training, load_seconds, moves):
    loaded = ev.ScriptLoaded(node=training.free_nodes()[0].id, pids=[], seconds=load_seconds)
    placed = decisions(training, loaded, failed(training, 0, "signal"), now=100)["nodes_placed"]
    assert (tuple(placed.members) != training.members) == moves


def test_a_checkpoint_that_could_not_be_loaded_does_not_excuse_a_stop_from_saving(training):
    state = apply(training, ev.CheckpointSaved(step=189, path="", seconds=0))
    assert recovery_decisions.ranks_to_save(state, {0: 87}) == []
    state = apply(state, ev.StateRestored(generation=1, step=1, rung="storage", reason=""))
    assert recovery_decisions.ranks_to_save(state, {0: 86, 1: 87}) == [1, 0]


def checked(state, *probes, platform="simulated"):
    state = apply(state, ev.NodeRequested(node="new", reason=""))
    state = apply(state, ev.NodeJoined(node="new", host="", pid=1))
    for name, passed in probes:
        probe = ev.Probe(name=name, passed=passed, detail="")
        state = apply(state, ev.NodeChecked(node="new", peer="", probes=[probe], platform=platform))
    return admission.judge_checks(state, SPEC)


def test_a_failed_collective_gets_a_second_try_and_a_wrong_answer_does_not(training):
    assert checked(training, ("collective", False)) is None
    assert checked(training, ("collective", False), ("collective", True)).kind == "node_admitted"
    assert checked(training, ("collective", False), ("collective", False)).kind == "node_lost"
    assert checked(training, ("compute", False)).kind == "node_lost"


def test_a_node_that_would_round_differently_is_not_admitted(training):
    verdict = checked(
        training.with_parts(replace(training.membership, platform="AVX512")),
        ("compute", True),
        platform="AVX2",
    )
    assert narrate(verdict) == "new runs AVX2 where the job has run AVX512"


def test_survivors_one_step_apart_heal_from_the_newest():
    assert peer_transfer.holders([7, 8, None, 8]) == [1, 3]
    assert peer_transfer.holders([None, None]) == []


@given(st.lists(st.booleans(), min_size=1).filter(any))
def test_state_reaches_every_rank_once_and_only_from_one_that_has_it(holds):
    have = {rank for rank, holding in enumerate(holds) if holding}
    for senders, receiver in peer_transfer.plan_transfers(sorted(have), len(holds)):
        assert senders
        assert have.issuperset(senders)
        assert receiver not in have
        have.add(receiver)
    assert len(have) == len(holds)


@pytest.mark.parametrize(
    ("policy", "deleted"),
    [
        ({"keep": 2}, [10, 20, 30, 40]),
        ({"keep": 1, "keep_every": "20 steps"}, [10, 30, 50]),
        ({"keep": 1, "keep_every": "3m"}, [20, 30, 50]),
    ],
)
def test_retention(policy, deleted):
    times = {step: step * 6.0 for step in range(10, 70, 10)}
    assert layout.expired(CheckpointSpec(**policy), times) == deleted


@pytest.mark.parametrize(
    ("every", "step", "seconds", "due"),
    [
        ("auto", 7, 299, False),
        ("auto", 7, 300, True),
        ("5 steps", 9, 1e6, False),
        ("5 steps", 10, 0, True),
    ],
)
def test_when_a_checkpoint_is_due(every, step, seconds, due):
    assert layout.is_due(CheckpointSpec(every=every), step, seconds) == due


def test_text_cannot_drive_a_terminal_and_a_secret_is_hidden_in_each_of_its_forms():
    assert printable("\x1b[31mred\x1b[0m\x1bc\r\u202e é\n") == "red\\x1bc\\r\\u202e é\n"
    key = "-----BEGIN-----\nsecretsecret\n}"
    assert Redactor([key, ""])(f"{key!r} secretsecret }}") == "'***' *** }"


def test_a_secret_that_the_cut_of_a_long_error_has_halved_is_hidden_too():
    secret = "hf_0123456789abcdefghijklmnopqrstuvwxyz"
    hide = Redactor([secret])
    report = failure_reports.from_exception(KeyError(f"{'x' * 15970}{secret}"), 1, 1)
    assert hide(report.error).endswith("x***")
    report = failure_reports.from_exception(ValueError(f"{secret}{'x' * 15980}"), 1, 1)
    assert hide(report.traceback).startswith("***x")


def test_an_error_that_names_a_file_in_another_encoding_can_be_sent():
    report = failure_reports.from_exception(OSError("no caf\udce9.txt"), 1, 1)
    assert ev.WorkerFailed.model_validate_json(report.model_dump_json()) == report
    assert report.error == "OSError: no caf\\udce9.txt"
