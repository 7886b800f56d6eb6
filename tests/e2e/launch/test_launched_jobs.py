"""Several launchers, each as if on a node of its own."""

import copy
import signal
import sys

import psutil
import pytest

from harness import SCRIPTS, Job, Site, nodes_with, wait_for
from launchers import codes, rendezvous_flags, start_host, trainer
from namespaces import CONTROLLER, Network, why_unavailable

pytestmark = pytest.mark.extended


def launcher_of(node, launchers):
    parents = {parent.pid for parent in psutil.Process(node["pid"]).parents()}
    return next(one for one in launchers if one.pid in parents)


def test_a_node_beyond_the_maximum_is_a_spare_and_takes_over(site):
    job, script = trainer(site)
    words = [*rendezvous_flags(2), *script]
    start_host(job, *words)
    others = [site.start("launch", *words) for _ in range(2)]
    status = job.until_training(spares=1)
    [spare], last = nodes_with(status, "spare"), nodes_with(status, "active")[-1]
    (lost := launcher_of(last, others)).kill()
    status = job.until_training(generation=2)
    assert spare["id"] in [node["id"] for node in nodes_with(status, "active")]

    # A launcher whose agent dies starts another.
    site.regrow("fault", "job", "kill-node")
    job.until_training(generation=3)
    job.finish()
    assert codes(others) == [-signal.SIGKILL if one is lost else 0 for one in others]
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]
    job.assert_undisturbed_result()


def test_a_range_of_nodes_grows_with_a_latecomer_and_shrinks_when_it_leaves(site):
    job, script = trainer(site)
    words = [*rendezvous_flags("1:2"), "--rdzv-conf=last_call_timeout=0", *script]
    start_host(job, *words)
    job.until_training()
    late = site.start("launch", *words)
    job.until_size(2, resizes=1)
    late.terminate()
    job.until_size(1, resizes=2)
    assert codes([late]) == [1]
    job.finish()
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


def test_sigterm_to_every_node_saves_and_the_same_command_resumes(site):
    job, script = trainer(site)
    words = [*rendezvous_flags(2), *script]
    start_host(job, *words)
    launchers = [job.process, site.start("launch", *words)]
    job.until_training()
    for one in launchers:
        one.terminate()
    assert codes(launchers) == [1, 1]
    assert job.checkpoints()

    changed = [site.start("launch", *words, "--other") for _ in range(2)]
    assert codes(changed) == [2, 2]
    assert job.terminal().count("has run before with another command") == 2

    (job.out / "finish").touch()
    assert codes([site.start("launch", *words) for _ in range(2)]) == [0, 0]
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


def test_nodes_that_do_not_fit_are_refused_and_a_job_does_not_wait_for_ever(site):
    (site.folder / "t.py").touch()
    words = rendezvous_flags(2)
    host = site.start("launch", *words, "--rdzv-conf=is_host=1,join_timeout=15", "t.py")
    wrong = site.regrow("launch", *words, "--rdzv-conf=is_host=0", "--nproc=3", "t.py", code=2)
    assert "This node has --nproc-per-node 3, and the one at localhost" in wrong.stderr
    assert codes([host]) == [1]
    assert "it has had 1 of 2 nodes for 15" in (site.folder / "terminal.txt").read_text()
    alone = site.regrow("launch", *words, "--rdzv-conf=is_host=0,join_timeout=1", "t.py", code=1)
    assert "no `regrow launch` answered" in alone.stderr


def test_an_unmodified_script_with_hooks_and_changed_arguments(site):
    (site.folder / "hook.sh").write_text('echo "$1 $#" >> hooks.txt')
    hooks = ["--pre-train-script=hook.sh", "--pre-train-args", "'pre one' two"]
    hooks += ["--post_train_script", "hook.sh", "--post_train_args=post"]
    results = {}
    for name, faults in {"calm": [], "hurt": ["8:1:kill"]}.items():
        (out := site.folder / name).mkdir()
        site.regrow("launch", "--nproc=2", *hooks, SCRIPTS / "own_loop.py", out, *faults)
        results[name] = (out / "own.pt").read_bytes()
    assert (site.folder / "hurt/fired-8").exists()
    assert results["calm"] == results["hurt"]
    assert (site.folder / "hooks.txt").read_text() == "pre one 2\npost 1\n" * 2

    (site.folder / "hook.sh").write_text("exit 4")
    failed = site.regrow("launch", *hooks, SCRIPTS / "own_loop.py", code=1)
    assert "hook.sh exited with code 4" in failed.stderr


@pytest.mark.soak
def test_a_sweep_runs_side_by_side(site):
    (site.folder / "t.py").write_text(
        "import pathlib, sys, time\npathlib.Path(sys.argv[1]).touch()\n"
        "while not all(pathlib.Path(name).exists() for name in 'ab'): time.sleep(0.05)"
    )
    assert codes([site.start("launch", "t.py", name) for name in "ab"]) == [0, 0]


def test_off_loopback_only_nodes_with_the_secret_are_let_in(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network(nodes=2) as network, Site(tmp_path) as site:
        job, script = trainer(site)
        words = [*rendezvous_flags(2, network.addresses[CONTROLLER]), *script]
        (kernel := tmp_path / "kernel.log").touch()
        (tmp_path / "more.yaml").write_text(f"health: {{kernel_log: {kernel}}}")
        words = ["--job", "more.yaml", *words]

        del site.env["GLOO_SOCKET_IFNAME"]

        def on(place, **variables):
            there = copy.copy(site)
            there.program = [*network.prefix(place), sys.executable, "-m", "regrow"]
            there.env = site.env | variables
            return there

        site.program = on(CONTROLLER).program
        start_host(job, *words)
        for variables, said in [
            ({"REGROW_HOME": str(tmp_path / "other")}, "does not hold the secret that this one"),
            ({"REGROW_LAUNCH_SECRET": "x" * 32}, "has in REGROW_LAUNCH_SECRET"),
            ({"REGROW_LAUNCH_SECRET": ""}, "needs at least 16"),
        ]:
            assert said in on("node-1", **variables).regrow("launch", *words, code=2).stderr
        assert not job.events("node_joined")

        secret = (site.home / "launch-secret").read_text().strip()
        unshared = {"REGROW_HOME": str(tmp_path / "other"), "REGROW_LAUNCH_SECRET": secret}
        first = on("node-1").start("launch", *words)
        active = nodes_with(job.until_training(), "active")
        assert [network.place_of(node["pid"]) for node in active] == [CONTROLLER, "node-1"]
        second = on("node-2", **unshared).start("launch", *words)
        job.until_training(spares=1)
        first.kill()
        job.until_training(generation=2)
        job.finish()
        assert codes([second]) == [0]
        job.assert_undisturbed_result()
        assert (site.home / "launch-secret").stat().st_mode & 0o777 == 0o600
        written = [tmp_path / "terminal.txt", *job.folder.glob("*.*")]
        assert not [path for path in written if secret in path.read_text()]


@pytest.mark.parametrize("stage", ["hook", "waiting"])
def test_a_signal_before_the_job_leaves_nothing(bare_site, stage):
    site = bare_site
    (temporary := site.folder / "tmp").mkdir()
    site.env["TMPDIR"] = str(temporary)
    (site.folder / "t.py").touch()
    # The trap starts a process that no listing from before the signal has.
    hook = "trap 'sleep 1000 & exit' TERM; touch begun; sleep 1000 & wait"
    (site.folder / "hook.sh").write_text(hook if stage == "hook" else "")
    words = [*rendezvous_flags(2), "--rdzv-conf=is_host=0", "--signals-to-handle=SIGUSR1"]
    launcher = site.start("launch", *words, "--pre-train-script=hook.sh", "t.py")
    wait_for(lambda: (site.folder / "begun").exists() or "waiting for" in Job(site, "t").terminal())
    launcher.send_signal(signal.SIGUSR1)
    assert codes([launcher]) == [1]
    site.assert_nothing_left()
    assert not list(temporary.glob("regrow-*"))
