"""Hardware signals and log rules in running jobs, and `regrow diagnose`."""

import gzip
import json
import subprocess

import pytest

from harness import ENDLESS, SCRIPTS, nodes_with, wait_for

XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=1, name=python\n"


def test_diagnose_reads_a_file_or_a_pipe_that_stays_open(bare_site):
    def diagnose(*words, **options):
        return bare_site.regrow("diagnose", *words, **options)

    log = bare_site.folder / "log"
    log.write_text(f"{XID.format(63)}noise\r\n{XID.format(48).strip()}", encoding="utf-8-sig")
    found = {"action": "reboot", "cause": "xid_48", "evidence": XID.format(48).strip()}
    assert json.loads(diagnose(log, "--json").stdout) == found
    bare_site.script("", health={"signals": {"xid_63": "replace"}})
    assert diagnose(log, "--job", "job.yaml").stdout.startswith("replace (xid_63): NVRM")
    assert diagnose("-").stdout == "ignore: no known signal\n"
    assert "Cannot read absent" in diagnose("absent", code=2).stderr
    log.write_bytes(gzip.compress(XID.format(48).encode()))
    assert "is compressed" in diagnose(log, code=2).stderr

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with bare_site.start("diagnose", "-", "--each", **pipes) as process:
        process.stdin.write(b"\xff\x00\n" + XID.format(79).encode())
        process.stdin.flush()
        assert process.stdout.readline().startswith(b"reboot (xid_79)")


def kernel_says(job, node, *codes):
    with (job.folder / "nodes" / node / "kernel.log").open("a") as log:
        log.writelines(map(XID.format, codes))


def test_a_fatal_xid_takes_its_node_out_and_harmless_ones_do_nothing(site):
    job = site.trainer(ENDLESS, nodes=2, spares=1, health={"signals": {"xid_63": "reboot"}}).start()
    job.until_training(spares=1)
    kernel_says(job, "node-2", 45, 92, *[13] * 100)
    wait_for(lambda: job.events("signal_seen"))
    site.regrow("fault", "job", "gpu-error", "--node", "node-1")
    job.until_training(spares=1, generation=2)
    kernel_says(job, "node-2", 63)
    active = nodes_with(job.until_size(2, resizes=1), "active")
    job.finish()
    job.assert_undisturbed_result()
    assert {node["id"] for node in active} == {"node-3", "node-4"}
    assert job.values("signal_seen", "cause") == ["xid_13", "xid_79", "xid_63"]
    [found] = job.events("diagnosed")
    assert (found["cause"], found["node"], found["counted"]) == ("hardware", "node-1", False)
    assert "fallen off the bus" in found["evidence"]
    assert job.values("resized", "steps_redone") == [0]


ECC = """
import pathlib, sys, torch.distributed as dist
dist.init_process_group("gloo")
error = "CUDA error: uncorrectable ECC error encountered"
if dist.get_rank() == 0:
    print("we watch out for", error, file=sys.stderr)
elif sys.argv[1] == "always" or not pathlib.Path("fired").exists():
    pathlib.Path("fired").touch()
    raise RuntimeError(error)
dist.barrier()
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("when", "code", "causes"),
    [("once", 0, ["hardware"]), ("always", 1, ["hardware", "hardware", "script_error"])],
)
def test_an_ecc_error_is_its_node_s_until_it_follows_the_job(site, when, code, causes):
    (site.folder / "ecc.py").write_text(ECC)
    job = site.job(["ecc.py", when], nodes=2, spares=1, recovery={"max_restarts": 0})
    job.run(code=code)
    assert job.values("diagnosed", "cause") == causes
    assert "node-1" not in job.values("node_lost", "node")


@pytest.mark.extended
def test_a_cause_that_the_user_calls_fatal_is_not_retried(site):
    signals = {"bad_shard": {"pattern": "shard \\d+ is empty", "action": "fail"}}
    job = site.script("raise OSError('shard 7 is empty')", health={"signals": signals})
    assert "bad_shard fails the job" in job.run(code=1).stderr
    assert len(job.events("generation_started")) == 1


MISBEHAVES = """
import os, runpy, sys, threading, time
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
lines = [[], ["speed 9"], ["speed 1"] * 3, ["loss is nan", "loss is nan"], ["speed 9", "done"]]
if rank == 1:
    print("a" * 5000 + "!")
    print(*lines[attempt], sep="\\n", flush=True)
if attempt < 4:
    threading.Event().wait()
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.extended
def test_each_kind_of_log_rule_restarts_a_script_and_a_slow_pattern_stalls_nothing(site):
    speed = {"pattern": r"speed (\d+)", "operator": "lt", "threshold": 5, "data_points": 3}
    rules = [
        {"name": "slow pattern", "pattern": "(a|aa)+$", "fault_on_match": True},
        {"name": "started", "pattern": "speed|loss", "start_within": 10},
        {"name": "alive", "pattern": "speed 9", "repeat_within": 3, "stop_pattern": "done"},
        {"name": "quick", **speed},
        {"name": "finite", "pattern": ".*nan", "fault_on_match": True},
    ]
    (site.folder / "script.py").write_text(MISBEHAVES)
    fields = {"nodes": 2, "health": {"log_rules": rules}, "recovery": {"max_restarts": 4}}
    job = site.job(["script.py", SCRIPTS / "own_loop.py", site.folder], **fields)
    job.run()
    assert job.values("diagnosed", "cause") == ["log_rule"] * 4
    reasons = [reason.partition(";")[0] for reason in job.values("diagnosed", "reason")]
    assert [reason.partition(" broke the log rule ")[2] for reason in reasons] == [
        "'started': no rank printed a matching line within 10.0 s",
        "'alive': it printed no matching line for 3.0 s",
        "'quick': its value was below 5 in 3 lines in a row, last 1",
        "'finite': it printed 'loss is nan'",
    ]
    assert "'slow pattern' is off" in job.values("notice", "reason")[0]
    assert not job.events("node_lost")
    assert (site.folder / "own.pt").exists()


@pytest.mark.extended
def test_a_script_s_last_line_can_break_a_rule_and_shows_no_secret(site):
    site.env["TOKEN"] = "correct-horse-battery"
    source = "import os\nprint('nan', 'x' * 185, os.environ['TOKEN'], flush=True)\nos._exit(0)"
    health = {"log_rules": [{"name": "finite", "pattern": "nan", "fault_on_match": True}]}
    job = site.script(source, secrets=["TOKEN"], health=health, recovery={"max_restarts": 0})
    assert "broke the log rule 'finite'" in job.run(code=1).stderr
    assert "correct" not in (job.folder / "journal.jsonl").read_text()


@pytest.mark.extended
def test_a_drill_cuts_a_node_off_from_its_peers(site):
    job = site.trainer(ENDLESS, nodes=2, spares=1, recovery={"max_restarts": 0}).start()
    job.until_training(spares=1)
    site.regrow("fault", "job", "cut-node", "--node", "node-1")
    job.until_training(generation=2)
    job.finish()
    job.assert_undisturbed_result()
    assert job.verdicts() == [("node_isolated", "replace", "node-1")]


@pytest.mark.extended
def test_a_setting_that_weakens_recovery_is_flagged_before_any_fault(site):
    job = site.script("", health={"audit_budget": 0})
    assert "Warning: health.audit_budget is 0" in site.regrow("validate", "job.yaml").stderr
    assert "health.audit_budget is 0" in job.run().stdout
