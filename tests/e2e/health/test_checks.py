"""The checks on real agents, and `regrow check`. `dcgmi` is a shell script here."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from failing_probes import HANGS, doubtful_details, inject_probe_faults, shell
from harness import Site, read_lines, wait_for
from regrow.core.health import admission
from regrow.infra.agent.probes import machine_probes, nccl_probes
from regrow.infra.controller import node_checks, nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job

SECRET = "open-sesame-123"


def fake_dcgmi(status):
    """Returns a PATH that has it."""
    test = {"name": "memory", "results": [{"entity_id": 0, "status": status}]}
    report = json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": [test]}]}})
    (program := Path("bin/dcgmi").absolute()).parent.mkdir()
    program.write_text(f"#!/bin/sh\necho \"$@\" >> dcgmi-calls\necho '{report}'\n")
    program.chmod(0o755)
    return f"{program.parent}:{os.environ['PATH']}"


@pytest.fixture
def new_controller(bare_site, monkeypatch):
    monkeypatch.setattr(admission, "_FIRST_PAUSE_SECONDS", 0.01)
    opened = []

    def new_controller(checks, **fields):
        Path("train.py").touch()
        spec = specs.from_command(["train.py"], {"health": {"checks": checks}, **fields})
        opened.append(Controller(open_job(spec)))
        nodes.acquire(opened[-1])
        return opened[-1]

    yield new_controller
    for job in opened:
        job.close()


def journal(job, kind):
    events = read_lines(job.folder.path / "journal.jsonl")
    return [event for event in events if event["kind"] == kind]


@pytest.mark.extended
def test_a_probe_that_gives_nothing_errors_or_hangs_after_agent_start_costs_no_node(
    new_controller, monkeypatch
):
    monkeypatch.setattr(node_checks, "_PEER_WAIT_SECONDS", 0)
    env = inject_probe_faults(Path.cwd(), "hang nothing error crash no-gpu") | {
        "PATH": fake_dcgmi("Fail")
    }
    job = new_controller({"probes": [shell("unsure", "exit 3")]}, nodes=2, env=env)
    nodes.check(job)
    nodes.release(job)
    assert [event["node"] for event in journal(job, "node_admitted")] == ["node-2", "node-1"]
    assert not journal(job, "node_lost")
    assert job.provider.running() == {"node-1", "node-2"}
    for said in ("did not finish", "code 0 and no result", "not ready", "signal 9", "sees no GPU"):
        assert said in doubtful_details(journal(job, "node_checked"))
    assert "unsure: exited with code 3" in journal(job, "node_admitted")[0]["reason"]
    assert not Path("dcgmi-calls").exists()  # local nodes share their GPUs


@pytest.mark.extended
def test_a_user_s_probe_keeps_one_node_out_and_a_hung_one_holds_up_no_other(
    new_controller, monkeypatch
):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setattr(node_checks, "_SPARE_WAIT_SECONDS", 0)
    monkeypatch.setattr(node_checks, "_PEER_WAIT_SECONDS", 0)
    script = f"""case $REGROW_NODE in
        node-1) echo "refused $TOKEN"; exit 1;;
        node-2) test -e hanging || {{ {HANGS}; }};;
        node-4) until test -e hanging; do sleep 0.05; done;;
    esac"""
    checks = {"probes": [shell("mine", script, timeout="1h")], "dcgm_level": 2}
    job = new_controller(
        checks, nodes=2, spares=2, secrets=["TOKEN"], env={"PATH": fake_dcgmi("Pass")}
    )
    nodes.check(job)
    assert [node.id for node in job.state.nodes_with("admitted")] == ["node-3", "node-4"]
    assert job.state.nodes["node-2"].status == "joined"

    nodes.check(job)
    assert job.state.nodes["node-2"].status == "admitted"
    wait_for(lambda: "sleep" not in [one.name() for one in Site(Path.cwd()).processes()])
    [lost] = journal(job, "node_lost")
    assert lost["reason"] == "failed its check (mine: exited with code 1: refused ***)"
    assert len(job.state.nodes["node-1"].checks) == 2
    assert set(Path("dcgmi-calls").read_text().splitlines()) == {"diag -r 2 -j"}


def test_regrow_check_grades_each_probe_and_leaves_no_process(bare_site):
    own = [
        shell("fine", 'test -e script.py && test -n "$REGROW_NODE"'),
        shell("bad", 'echo run >> runs; printf "\\033[31m[bold]$TOKEN"; exit 1'),
        shell("slow", HANGS, timeout=0.2),
        {"name": "buggy", "command": ["python", "-Sc", "1 / 0"]},
        {"name": "absent", "command": ["./nowhere"]},
        {"name": "script", "command": ["script.py"]},
    ]
    checks = {"probes": own, "min_bandwidth": "900TB/s", "gpus": 8}
    bare_site.script("", secrets=["TOKEN", "UNSET"], health={"checks": checks})
    bare_site.env |= {"TOKEN": SECRET, "PATH": fake_dcgmi("Pass")}
    said = bare_site.regrow("check", "--job", "job.yaml", "--json", code=1)
    report = json.loads(said.stdout)
    assert "Warning: secrets: UNSET is not set here" in said.stderr
    assert not bare_site.processes()
    assert {probe["name"]: probe["result"] for probe in report["probes"]} == {
        **dict.fromkeys(["compute", "memory", "disk", "dcgm", "fine", "script"], "passed"),
        **dict.fromkeys(["collective", "bad"], "failed"),
        **dict.fromkeys(["gpus", "slow", "buggy", "absent"], "doubtful"),
    }
    assert "exited with code 1: [bold]***" in [probe["detail"] for probe in report["probes"]]
    assert Path("runs").read_text().split() == ["run"] * 2


@pytest.mark.extended
@pytest.mark.parametrize(
    ("status", "result", "code"),
    [("Pass", "passed", 0), ("Skip", "doubtful", 0), ("Fail", "failed", 1)],
)
def test_regrow_check_runs_dcgmi_where_it_is_installed(bare_site, status, result, code):
    bare_site.env["PATH"] = fake_dcgmi(status)
    *lines, last = bare_site.regrow("check", "--seconds", "1", code=code).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["passed"] * 5 + [result]
    assert last.startswith(f"{result}: torch")
    assert Path("dcgmi-calls").read_text() == "diag -r 1 -j\n"


@pytest.mark.extended
def test_ctrl_c_ends_regrow_check_with_its_probes(bare_site):
    bare_site.script("", health={"checks": {"probes": [shell("slow", HANGS, timeout="1h")]}})
    process = bare_site.start("check", "--job", "job.yaml", start_new_session=True)
    wait_for(Path("hanging").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert not bare_site.processes()
    assert "Traceback" not in Path("terminal.txt").read_text()


def test_regrow_check_refuses_bad_input(bare_site):
    said = bare_site.regrow("check", "--seconds", "-1", code=2).stderr
    assert "--seconds: '-1' must be a positive duration" in said


def test_the_stress_goes_on_and_catches_a_late_wrong_answer(monkeypatch):
    products = iter(range(10**9))

    def wrong_once(left, right):
        return torch.matmul(left, right) + (next(products) == 11)

    monkeypatch.setattr(torch.Tensor, "__matmul__", wrong_once)
    with pytest.raises(machine_probes.ProbeFailed, match="wrong on cpu"):
        machine_probes.compute([torch.device("cpu")], seconds=3600)


def test_a_gpu_on_the_bus_is_expected_of_a_machine_that_the_node_has_to_itself(monkeypatch):
    (device := Path("bus/0000:01:00.0")).mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    monkeypatch.setattr(machine_probes, "_PCI_DEVICES", device.parent)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert not machine_probes.is_fitted(dedicated=True)  # CUDA_VISIBLE_DEVICES hides it on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert machine_probes.is_fitted(dedicated=True)


@pytest.mark.parametrize(
    ("driver", "layer", "state", "in_container", "fabric"),
    [
        ("efa", "Unknown", "4: ACTIVE", True, "EFA"),
        ("efa", "Unknown", "4: ACTIVE", False, None),
        ("mlx5_core", "InfiniBand", "4: ACTIVE", True, "InfiniBand"),
        ("mlx5_core", "InfiniBand", "1: DOWN", True, None),
        ("mlx5_core", "Ethernet", "4: ACTIVE", True, None),
    ],
)
def test_the_fast_network_that_a_node_can_use(
    monkeypatch, driver, layer, state, in_container, fabric
):
    adapter = Path("verbs/uverbs0/device")
    (port := adapter / "infiniband/adapter_0/ports/1").mkdir(parents=True)
    (port / "link_layer").write_text(f"{layer}\n")
    (port / "state").write_text(f"{state}\n")
    (adapter / "driver").symlink_to(f"../../drivers/{driver}")
    Path("dev").mkdir()
    Path("dev/uverbs0" if in_container else "dev/rdma_cm").touch()
    monkeypatch.setattr(nccl_probes, "_VERBS", Path("verbs"))
    monkeypatch.setattr(nccl_probes, "_DEVICES", Path("dev"))
    assert nccl_probes._fabric() == fabric
