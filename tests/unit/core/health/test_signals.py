"""What lines and readings mean, and who is blamed for them. The lines are model-written."""

import json
from dataclasses import replace

import pytest

from harness import ROOT, read_lines
from regrow.core.common.adapters import OWN_LOOP
from regrow.core.common.errors import BadInput
from regrow.core.config.health_spec import HealthSpec
from regrow.core.health import blame, classify, gpus
from regrow.core.job import events as ev
from simulation.scenario import Scenario

SAMPLES = ROOT.parent / "shared/data/failure-signals.jsonl"


def xid(code, text="pid=7, name=python", device="0000:a0:1c"):
    return f"[ 12.5] NVRM: Xid (PCI:{device}): {code}, {text}"


def verdict(*lines, **signals):
    table = classify.SignalClassifier(HealthSpec(signals=signals).signals, timeout_seconds=0.1)
    signal = classify.strongest(table.read("\n".join(lines)))
    return signal.action, signal.cause


def reset_needed(new):
    return xid(154, f"GPU recovery action changed from 0x1 (GPU Reset Required) to {new}")


@pytest.mark.parametrize(
    ("line", "action", "cause"),
    [
        (xid(32), "restart", "xid_32"),
        (xid(32).replace(" ", "\xa0"), "restart", "xid_32"),
        ("exporter: nvmlDeviceGetPowerUsage returned: GPU is lost", "reboot", "gpu_lost"),
        (
            "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 8 : CUDA error 401",
            "reboot",
            "nvls_fabric_manager",
        ),
        (xid(92), "ignore", "xid_92"),
        (xid(120), "reboot", "xid_120"),
        (xid(64), "replace", "xid_64"),
        (xid(999), "reboot", "xid_999"),
        (xid(45), "ignore", "xid_45"),
        (xid(45, "Ch 00000002 caused by previous Xid 48"), "restart", "xid_45"),
        (xid(79, "GPU has fallen off the bus."), "reboot", "xid_79"),
        (xid(146, "TLW_RX Nonfatal XC0 i0 Link 02"), "ignore", "xid_146_nonfatal"),
        (xid(146, "TLW_RX Fatal XC1 i0 Link 02"), "reboot", "xid_146_fatal"),
        (reset_needed("0x2 (Node Reboot Required)"), "reboot", "xid_154"),
        (reset_needed("0x0 (None)"), "ignore", "xid_154_cleared"),
        ("4,881,991,-;NVRM: Xid (0000:03:00): 62, 0c83(1780)", "reboot", "xid_62"),
        ("SXid (PCI:0000:04:00.0): 22013, Non-fatal, Link 5 Minion", "ignore", "sxid_22013"),
        ("SXid (PCI:0000:04:00.0): 19084, Non-fatal, Link 5 AN1", "reboot", "sxid_19084"),
        ("SXid (PCI:0000:04:00.0): 24007, Fatal, Link 5 timeout", "reboot", "sxid_24007"),
        ("EDAC MC0: 3 CE memory scrubbing error on DIMM_A1", "ignore", "edac_corrected"),
        ("EDAC MC0: 1 UE memory scrubbing error on DIMM_A1", "replace", "edac_uncorrected"),
        ("Memory cgroup out of memory: Killed process 7 (python)", "restart", "host_oom"),
        (
            "a.py:1: UserWarning: Error 802: system not yet initialized",
            "reboot",
            "fabric_manager_down",
        ),
        ("a.py:1: UserWarning: CUDA out of memory is likely", "ignore", "python_warning"),
        ("h:1:2 [0] NCCL INFO NET/IB : Got completion 3, will not fail", "ignore", "nccl_info"),
        ("WARNING: ConnectionResetError(104) from the tracker, retrying", "ignore", "handled"),
        ("CUDA out of memory. Retrying with a batch of 8", "ignore", "handled"),
        ("ValueError: bad config, not retrying", "fail", "script_error"),
        ("MeanSquaredError: 0.0123", "ignore", "none"),
        ("RuntimeError: the subsystem not yet initialized", "restart", "exception"),
        ("sample: the wheels have fallen off the bus", "ignore", "none"),
        (xid(95, device="0000:01:00 GPU-I:05"), "reboot", "xid_95"),
        ("EXT4-fs (loop7): Remounting filesystem read-only", "ignore", "none"),
        ("EXT4-fs (md0): Remounting filesystem read-only", "replace", "fs_read_only"),
        ("step 7 loss 0.1 errors 0 nan_steps 0 timeout 600", "ignore", "none"),
        ("\x1b[31mKeyError\x1b[0m: 'labels'", "fail", "script_error"),
        ("RuntimeError: CUDA error: device-side assert triggered", "fail", "cuda_assert"),
        ("RuntimeError: CUDA error: unspecified launch failure", "restart", "cuda_error"),
        ("botocore.exceptions.ReadTimeoutError: Read timeout", "restart", "network_error"),
        ("RuntimeError: something new", "restart", "exception"),
    ],
)
def test_one_line(line, action, cause):
    assert verdict(line) == (action, cause)


@pytest.mark.skipif(not SAMPLES.exists(), reason="the samples are kept outside the project")
def test_lines_from_the_field():
    for sample in read_lines(SAMPLES):
        allowed = [sample["action"], *sample.get("also_ok", [])]
        assert verdict(sample["text"])[0] in allowed, json.dumps(sample)


def test_a_culprit_counts_for_more_than_its_victims_wherever_it_stands():
    victim = "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer"
    bug, killed = "TypeError: bad operand", "Out of memory: Killed process 7 (python)"
    assert verdict(victim, killed, victim) == ("restart", "host_oom")
    assert verdict(victim, bug) == ("fail", "script_error")
    assert verdict(bug, xid(45), xid(95), xid(79)) == ("reboot", "xid_95")


def test_a_reset_that_is_no_longer_needed_clears_only_its_own_gpu():
    needed, cleared = reset_needed("0x4 (Drain and Reset)"), reset_needed("0x0 (None)")
    assert verdict(needed, cleared)[0] == "ignore"
    assert verdict(needed, cleared.replace("a0:1c", "b0:1c"))[0] == "reboot"


def test_users_change_a_cause_s_action_and_add_causes():
    assert verdict(xid(63), xid_63="replace") == ("replace", "xid_63")
    assert verdict(xid(149, "Fatal"), xid_149="ignore") == ("ignore", "xid_149_fatal")
    mine = {"pattern": "^ValueError: stale", "action": "restart"}
    assert verdict("ok", "ValueError: stale handle", nfs=mine) == ("restart", "nfs")
    fatal = {"pattern": "loss is nan", "action": "fail"}
    assert verdict("ImportError: no apex", "loss is nan", nan=fatal) == ("fail", "nan")
    drill = {"pattern": "name=drill", "action": "ignore"}
    assert verdict(xid(79, "name=drill"), xid(79), xid_79=drill) == ("reboot", "xid_79")
    with pytest.raises(BadInput, match=r"health\.signals\.slow: its pattern takes too long"):
        verdict("a" * 5000 + "!", slow={"pattern": "(a|aa)+$", "action": "fail"})


def test_a_worker_only_quotes_the_kernel():
    table, text = classify.SignalClassifier({}, 1), f"{xid(79)}\nEDAC MC0: 1 UE memory read error"
    assert (len(table.read(text)), table.read(text, of_a_worker=True)) == (2, [])


def causes(*readings):
    watch = gpus.GpuTracker()
    return [signal.cause for reading in readings for signal in watch.note(reading)]


WELL = gpus.GpuReading(2, remap_pending=False, links=18, degrees=60, slowdown_degrees=89)
BOTH = {"a": WELL, "b": WELL}


@pytest.mark.parametrize(
    ("reading", "cause"),
    [
        ({"a": WELL}, "gpu_missing"),
        (BOTH | {"b": WELL._replace(uncorrected_errors=3)}, "ecc_uncorrected"),
        (BOTH | {"b": WELL._replace(remap_pending=True)}, "remap_pending"),
        (BOTH | {"b": WELL._replace(remap_failed=True)}, "remap_failed"),
        (BOTH | {"b": WELL._replace(links=17)}, "nvlink_down"),
        (BOTH | {"b": WELL._replace(degrees=90)}, "gpu_hot"),
    ],
)
def test_a_bad_reading_counts_once_and_only_if_it_lasts(reading, cause):
    nearly = [reading] * (gpus.READINGS_IN_A_ROW - 1)
    assert causes(BOTH, *nearly, BOTH, *nearly) == []
    assert causes(BOTH, *nearly * 5) == [cause]


def test_a_driver_that_shows_no_gpu_or_answers_nothing_is_no_fault():
    assert (
        causes(*[{}] * 20, BOTH, *[{}] * 20, *[dict.fromkeys(BOTH, gpus.GpuReading())] * 20) == []
    )


@pytest.fixture
def world():
    world = Scenario(3, 1)
    return world.run_for(10)


def crash(world, rank, cause, action):
    """The job gets as far as a new generation, and makes no step."""
    node, number = world.state.members[rank], world.state.generation.number
    world.makes_steps = False
    world.signal(node, cause, action)
    failed = {"node": node, "rank": rank, "how": "error", "error": "RuntimeError: CUDA error"}
    world.report(node, ev.WorkerFailed(generation=number, **failed))
    world.run_for(10)
    world.clock.skip(7200)  # however slowly it fails
    return world.events_of(ev.Diagnosed)[-1]


def test_an_application_s_error_that_keeps_to_one_gpu_takes_that_node_out(world):
    node = world.state.members[1]
    found = [crash(world, 1, "xid_31", "restart") for _ in range(3)]
    assert [one.cause for one in found] == ["script_error", "script_error", "hardware"]
    assert (found[-1].node, found[-1].counted) == (node, False)
    assert "xid_31 on one GPU in 3 generations" in found[-1].reason


def test_the_same_error_on_one_gpu_after_another_blames_the_job(world):
    found = [crash(world, turn % 3, "xid_31", "restart") for turn in range(4)]
    assert [one.action for one in found] == ["restart"] * 3 + ["fail"]
    assert not world.events_of(ev.NodeLost)


def test_a_fatal_error_that_follows_the_job_costs_two_nodes_and_no_more(world):
    found = [crash(world, 0, "xid_109", "reboot") for _ in range(8) if not world.state.closing]
    assert len({one.node for one in found if one.cause == "hardware"}) == 2
    assert "the job is the likelier cause" in world.events_of(ev.Notice)[0].reason
    assert found[-1].action == "fail"


def test_a_job_that_reports_no_steps_keeps_no_gpu_that_is_dead_for_certain(world):
    earlier = [ev.NodeLost(node=node, how="faulty", cause="xid_79", reason="") for node in "ab"]
    facts = {"node": "node-1", "generation": 1, "action": "reboot", "evidence": "", "sure": True}
    state, seen = (
        replace(world.state, health=replace(world.state.health, evicted=tuple(earlier))),
        ev.SignalSeen(cause="xid_79", **facts),
    )
    assert blame.judge(state, seen).kind == "notice"
    assert blame.judge(replace(state, adapter=OWN_LOOP), seen).kind == "node_lost"


def test_a_node_is_rebooted_once_and_replaced_when_the_error_comes_back():
    world = Scenario(3, 1, provider={"kind": "slurm"}).run_for(10)
    for _ in range(2):
        world.signal("node-1", "xid_79", "reboot")
        world.run_for(10)
    assert [one.node for one in world.events_of(ev.NodeRebooted)] == ["node-1"]
    assert [one.node for one in world.events_of(ev.NodeReleased)] == ["node-1"]


def test_a_doubtful_signal_costs_no_step_and_never_the_whole_fleet(world):
    for _ in range(5):
        world.signal(world.state.members[0], "gpu_hot", "replace", sure=False)
        world.run_for(10)
    assert [one.steps_redone for one in world.events_of(ev.Resized)] == [0, 0]
    assert not world.events_of(ev.Diagnosed)


def test_a_crash_on_a_node_that_waits_to_be_relieved_is_that_node_s(world):
    assert blame.after_crash(world.state, "node-1") is None
    world.signal("node-1", "gpu_missing", "reboot", sure=False)
    assert blame.after_crash(world.state, "node-1").cause == "gpu_missing"
