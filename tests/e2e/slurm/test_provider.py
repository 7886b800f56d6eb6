"""The provider against a real slurmctld. Unless agents must connect, `setup` only sleeps."""

import re
import stat
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import provider_contract
from harness import Site, wait_for
from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.core.recovery.node_pool import RemovalReason
from regrow.infra.controller import nodes
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError
from regrow.infra.providers.slurm import allocation, bad_hosts
from slurm.cluster import HOSTS

pytestmark = pytest.mark.extended
IDLE = {"setup": "touch up-$SLURMD_NODENAME; sleep 3000"}
XID = RemovalReason("reports Xid 79", proven=True)


def launch(job, *names, provider=None):
    """Returns the machine of each."""
    machines = {}

    def all_launched():
        for news in (provider or job.provider).acquire(names, job.endpoint):
            if isinstance(news, ev.NodeLaunched):
                machines[news.node] = news.machine
        return len(machines) == len(names)

    wait_for(all_launched, "launches")
    return [machines[name] for name in names]


def delay(job, node, containing):
    def reasons():
        return [
            one for one in job.provider.acquire([node], job.endpoint) if containing in one.reason
        ]

    return wait_for(reasons, containing)[0].reason


def with_grievances(job, grievances):
    job.provider = lookup.open_provider(job.spec, job.folder, {}, grievances.get)
    return job.provider


@pytest.mark.parametrize("inside", [False, True], ids=["sbatch", "allocation"])
def test_it_keeps_the_contract(cluster, new_controller, monkeypatch, inside):
    if inside:
        monkeypatch.setenv("SLURM_JOB_ID", cluster.allocate(3))
        monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    job = new_controller(nodes=2)
    provider_contract.assert_kept(job)
    assert len({node.machine for node in job.state.nodes.values()} & set(HOSTS)) == 3
    assert len(cluster.jobs("--state=RUNNING,PENDING")) == inside
    assert any(call.startswith("sbatch") for call in cluster.calls()) != inside
    assert not job.folder.unreleased.exists()


@pytest.mark.parametrize(
    "inside", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["sbatch", "allocation"]
)
def test_it_adopts_nodes_even_if_slurmctld_is_away_at_first(cluster, load, monkeypatch, inside):
    @contextmanager
    def outage():
        wait_for(lambda: steps() == 3)  # an srun that is still asking for one may be refused later
        cluster.stop_slurmctld()
        yield
        cluster.start_slurmctld()

    def steps():
        ids = cluster.run("squeue", "--steps", "--noheader", "--format=%i").split()
        return sum(not one.endswith(".batch") for one in ids)

    def jobs():
        return len(cluster.jobs("--state=RUNNING,PENDING"))

    if inside:
        monkeypatch.setenv("SLURM_JOB_ID", cluster.allocate(4))
    provider_contract.leave_nodes(spec := load(nodes=2, recovery={"heartbeat_timeout": 60}))
    with provider_contract.successor_of(spec, outage) as job:
        provider_contract.assert_adopted(job, steps if inside else jobs)
    assert jobs() == inside


def test_a_job_has_its_settings_and_no_secret_gets_out(
    cluster, new_controller, monkeypatch, tmp_path
):
    monkeypatch.setenv("REGROW_HOME", str(home := tmp_path / "a b'%j$(x)"))
    monkeypatch.setenv("HF_TOKEN", "hf-very-secret")
    monkeypatch.setenv("SQUEUE_PARTITION", "cpu")
    settings = {"partition": "train", "account": "team", "gres": "gpu:1", "time_limit": "90m"}
    settings["sbatch_flags"] = ["--nice=7", "--exclude=n[1-2]"]
    monkeypatch.setenv("BASH_FUNC_module%%", "() { true; }")
    job = new_controller(settings, secrets=["HF_TOKEN"], setup=f"module load x; {IDLE['setup']}")
    [host] = launch(job, "node-1")
    wait_for(Path(f"up-{host}").exists)
    [listed] = cluster.jobs()
    assert re.fullmatch(r"regrow\.job\.\w{8}", listed.pop("name"))
    wanted = {"comment": "run=1,node=node-1", "account": "team", "gres": "gres:gpu:1"}
    assert listed.items() >= (wanted | {"limit": "1:30:00", "nice": "7", "host": "n3"}).items()

    ours = [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"]]
    shown = [" ".join(one.info["cmdline"]).encode() for one in ours]
    stored = [path.read_bytes() for path in cluster.folder.glob("s*/**/*") if path.is_file()]
    assert any(b"regrow.infra.providers.slurm.node" in text for text in stored)
    assert not any(job.endpoint.token.encode() in text for text in shown + stored)
    assert not any(b"hf-very-secret" in text for text in stored)

    def holders():
        files = [path for path in home.rglob("*") if path.is_file()]
        return [path for path in files if job.endpoint.token.encode() in path.read_bytes()]

    [node_config] = set(holders()) - {job.folder.leader_record}
    assert {
        stat.S_IMODE(path.stat().st_mode) for path in (node_config, job.folder.leader_record)
    } == {0o600}
    job.close()
    assert not holders()


def test_a_suspect_is_excluded_and_never_drained(cluster, new_controller, monkeypatch):
    cluster.occupy("--nodelist=n[2-4]", "--nodes=3")
    job = new_controller(**IDLE)
    provider = with_grievances(job, grievances := {})
    assert launch(job, "node-1") == ["n1"]
    assert re.fullmatch(r"Slurm job \d+ is pending \(Resources\)", delay(job, "node-2", "Resour"))
    waiting = cluster.job_of("node-2")["id"]

    grievances["node-1"] = RemovalReason("sent no heartbeat", proven=False)
    provider.replace(["node-1"])
    wait_for(lambda: cluster.states()["n1"] == "idle")
    delay(job, "node-2", "pending")
    assert cluster.job_of("node-2")["excluded"] == "n1"

    monkeypatch.setattr(bad_hosts, "SUSPICION_SECONDS", 0.0)
    assert launch(job, "node-2") == ["n1"]
    assert cluster.job_of("node-2")["id"] == waiting


def test_proven_faults_drain_only_so_many_machines(cluster, new_controller):
    job, names = new_controller(**IDLE), ["node-1", "node-2", "node-3"]
    provider = with_grievances(job, grievances := {})
    hosts = launch(job, *names)
    grievances |= dict.fromkeys(names, XID)
    provider.replace(names)
    reasons = [cluster.reason(host) for host in hosts]
    assert reasons == ["Regrow job job: it reports Xid 79"] * 2 + ["none"]
    assert f"{hosts[2]} is only excluded" in provider.poll_status().notes[2]
    assert launch(job, "node-4")[0] not in hosts
    assert cluster.job_of("node-4")["excluded"] == hosts[2]


@pytest.mark.soak
def test_a_machine_that_fails_the_jobs_own_probe_is_only_excluded(cluster, new_controller):
    probe = {"name": "mounts", "command": ["sh", "-c", 'test "$SLURMD_NODENAME" != n1']}
    job = new_controller(nodes=2, health={"checks": {"probes": [probe]}})
    for stage in (nodes.acquire, nodes.check, nodes.release, nodes.acquire, nodes.check):
        stage(job)
    assert [node.machine for node in job.state.nodes_with("admitted")] == ["n2", "n3"]
    assert (cluster.job_of("node-3")["excluded"], cluster.reason("n1")) == ("n1", "none")


def test_without_the_right_to_drain_a_machine_is_excluded(cluster, new_controller):
    cluster.wrap("scontrol", 'exec setpriv --reuid=65534 --regid=65534 --clear-groups {} "$@"')
    job = new_controller(**IDLE)
    provider = with_grievances(job, grievances := {})
    [host] = launch(job, "node-1")
    grievances["node-1"] = XID
    provider.replace(["node-1"])
    assert "Slurm refuses to take it out" in provider.poll_status().notes[0]
    assert cluster.reason(host) == "none"
    delay(job, "node-2", "pending")
    assert cluster.job_of("node-2")["excluded"] == host


def test_hyperpod_is_asked_for_repairs_and_its_own_verdict_is_a_notice(
    cluster, new_controller, monkeypatch, tmp_path
):
    monkeypatch.setattr(bad_hosts, "_HYPERPOD_FILE", tmp_path / "job.yaml")
    job = new_controller(**IDLE)
    provider = with_grievances(job, grievances := {})
    hosts = launch(job, "node-1", "node-2", "node-3")
    grievances |= {"node-1": XID, "node-2": XID}
    assert not provider.reboot("node-2")
    provider.replace(["node-1", "node-2"])
    assert [cluster.reason(host) for host in hosts] == ["Action:Replace", "Action:Reboot", "none"]
    assert all(cluster.states()[host].startswith("fail") for host in hosts[:2])

    cluster.run("scontrol", "update", f"NodeName={hosts[2]}", "State=FAIL", "Reason=Action:Reboot")
    [finding] = provider.poll_status().findings
    assert (finding.node, finding.verdict) == ("node-3", "release")


def test_calls_do_not_grow_with_the_nodes_or_with_the_asking(cluster, new_controller):
    cluster.occupy("--nodes=4")
    job, names = new_controller({"status_interval": 2}), [f"node-{n}" for n in range(1, 21)]
    before, began = len(cluster.calls()), time.monotonic()
    for _ in range(300):
        assert len(list(job.provider.acquire(names, job.endpoint))) == 20
        job.provider.running()
        job.provider.poll_status()
    job.provider.release(names)
    seconds, calls = time.monotonic() - began, [one.split()[0] for one in cluster.calls()[before:]]
    assert (calls.count("sbatch"), calls.count("scancel")) == (20, 1)
    assert len(calls) - 21 <= 1 + seconds
    assert len(calls) <= 1 + 10 * seconds
    assert len(cluster.jobs()) == 1


def test_an_sbatch_whose_reply_is_lost_is_not_repeated(cluster, new_controller):
    job = new_controller(**IDLE)
    cluster.wrap("sbatch", '{} "$@" >/dev/null; echo "Socket timed out on send/recv" >&2; exit 1')
    delay(job, "node-1", "not answering")
    assert launch(job, "node-1") == ["n1"]
    assert len(cluster.jobs()) == 1


def test_while_slurmctld_is_away_no_node_is_lost_and_one_can_be_ended(
    cluster, new_controller, tmp_path
):
    job = new_controller(**IDLE)
    hosts = launch(job, "node-1", "node-2")
    wait_for(lambda: all(Path(f"up-{host}").exists() for host in hosts))
    cluster.stop_slurmctld()
    with pytest.raises(ProviderError, match="Slurm is not answering"):
        wait_for(lambda: job.provider.poll_status().findings)
    assert job.provider.running() == {"node-1", "node-2"}
    assert delay(job, "node-3", "not answering")
    job.provider.release(["node-1"])
    wait_for(lambda: sum(one.name() == "sleep" for one in Site(tmp_path).processes()) == 1)

    cluster.start_slurmctld()
    launch(job, "node-3")
    wait_for(lambda: {one["comment"][-1] for one in cluster.jobs()} == {"2", "3"})


def sruns(cluster):
    return sum(call.startswith("srun") for call in cluster.calls())


def test_a_step_that_a_restarted_slurmctld_refuses_is_asked_for_again(
    cluster, new_controller, monkeypatch, tmp_path
):
    def asked_again():
        assert job.provider.running() == {"node-1"}
        return sruns(cluster) > 1

    monkeypatch.setenv("SLURM_JOB_ID", cluster.allocate(1))
    job = new_controller(**IDLE)
    cluster.wrap("srun", f'until test -e {tmp_path}/go; do sleep 0.1; done; exec {{}} "$@"')
    assert launch(job, "node-1") == ["n1"]
    cluster.stop_slurmctld()
    with cluster.frozen("n1"):
        cluster.start_slurmctld()
        Path("go").touch()
        wait_for(asked_again)
    wait_for(lambda: asked_again() and Path("up-n1").exists())
    assert len(cluster.jobs()) == 1


def test_a_step_that_is_refused_for_good_ends_its_node(cluster, new_controller, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", cluster.allocate(1))
    monkeypatch.setattr(allocation, "REFUSAL_SECONDS", 1.0)
    job = new_controller(**IDLE)
    cluster.wrap("srun", 'exec {} --cpus-per-task=99 "$@"')
    launch(job, "node-1")
    wait_for(lambda: not job.provider.running())
    assert sruns(cluster) > 1
    assert "Unable to create step" in job.provider.why_gone("node-1")


def test_two_homes_with_one_job_name_leave_each_other_alone(cluster, new_controller, monkeypatch):
    launch(first := new_controller(**IDLE), "node-1")
    before = cluster.jobs()
    with monkeypatch.context() as patch:
        patch.setenv("REGROW_HOME", str(Path.cwd() / "other"))
        launch(second := new_controller(**IDLE), "node-1")
        second.close()
    assert cluster.jobs("--state=RUNNING") == before
    assert first.provider.running() == {"node-1"}


def test_an_allocation_submits_only_for_machines_that_it_has_lost(
    cluster, new_controller, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", own := cluster.allocate(2))
    job = new_controller(nodes=2, **IDLE)
    assert launch(job, "node-1", "node-2") == ["n1", "n2"]
    assert delay(job, "node-3", "Slurm") == f"Slurm job {own} has 2 nodes, and none is free"
    assert "--no-kill" in job.provider.poll_status().notes[0]

    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    launch(job, "node-3")
    like = {"gres": "gres:gpu:1", "limit": "30:00"}
    assert cluster.job_of("node-3").items() >= like.items()
    job.close()
    assert [one["id"] for one in cluster.jobs("--state=RUNNING,PENDING")] == [own]


def test_a_step_gets_its_machines_share_of_the_gpus_and_no_srun_variable(
    cluster, new_controller, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", cluster.allocate(2, "--gpus=2"))
    monkeypatch.setenv("SRUN_CPUS_PER_TASK", "1")
    job = new_controller(
        nodes=2, setup='echo "$SLURM_STEP_GPUS$SRUN_CPUS_PER_TASK" >> seen; exit 1'
    )
    launch(job, "node-1", "node-2")
    wait_for(lambda: Path("seen").exists() and Path("seen").read_text().count("\n") == 2)
    assert Path("seen").read_text() == "0\n0\n"


def test_a_node_that_cannot_start_says_why(cluster, new_controller):
    job = new_controller(setup="echo no such module; exit 7")
    nodes.acquire(job)
    said = "`setup` exited with code 7 after no such module; see "
    assert said in job.state.nodes["node-1"].loss.reason


@pytest.mark.parametrize(
    ("provider", "fields", "said"),
    [
        ({"partition": "nope"}, {}, "Invalid partition name"),
        ({"gres": "gpu:8"}, {}, "--gres=gpu:8`: allocation failure"),
        ({"sbatch_flags": "--bogus=1"}, {}, "unrecognized option"),
        ({"time_limit": "2-0"}, {}, "train allows 1-00:00:00"),
        ({}, {"nodes": 5}, "the job needs 5, and its partition has 4 nodes"),
        ({"use_allocation": True}, {}, "SLURM_JOB_ID is not set"),
        ({"controller_host": "10.77.0.9"}, {}, "not an IPv4 address of this machine"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_submitted(
    cluster, load, provider, fields, said
):
    with pytest.raises(BadInput, match=re.escape(said)):
        open_job(load(provider, **fields))
    assert cluster.jobs() == []
