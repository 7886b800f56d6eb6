"""What needs no cluster: the job file's section, and what is made of Slurm's answers."""

import re

import pytest

from harness import ROOT
from regrow.core.common.adapters import RUN_STEPS
from regrow.core.common.errors import BadInput
from regrow.core.health import provider_status
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers.slurm import config_warnings
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.providers.slurm.node_config import SlurmNodeConfig

DAY = 86400


def running(seconds=DAY, **fields):
    facts = {"state": "RUNNING", "start": "0", "end": str(seconds), "nodes": "1"}
    return SlurmJob("7", **facts | fields)


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("4h", 240), ("90s", 2), ("04:00:00", 240), ("2-00:30:01", 2911), ("1-12", 2160)],
)
def test_a_time_limit_is_a_duration_or_in_slurms_form(load, limit, minutes):
    assert f"--time={minutes}" in load({"time_limit": limit}).provider.flags


def test_a_time_limit_needs_no_quotes(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "command: a.yaml.py\nprovider:\n  kind: slurm\n  time_limit: 12:00:00\n"
    )
    (tmp_path / "a.yaml.py").touch()
    assert "--time=720" in specs.from_file(file).provider.flags


@pytest.mark.parametrize(
    ("provider", "said"),
    [
        ({"time_limit": 60}, "with a unit"),
        ({"time_limit": "30:00"}, "with a unit"),
        ({"time_limit": "0-0"}, "with a unit"),
        ({"gres": "8"}, "gpu:8"),
        ({"partition": "a b"}, "must look like"),
        ({"sbatch_flags": "-q high"}, "long flag"),
        ({"sbatch_flags": ["--time=5"]}, "provider.time_limit"),
        ({"sbatch_flags": ["--nodes=2"]}, "one job for each node"),
        ({"sbatch_flags": ["--qos=a\n#SBATCH --wait"]}, "long flag"),
    ],
)
def test_a_wrong_setting_is_refused(load, provider, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        load(provider)


def test_a_node_is_a_whole_machine_unless_the_job_says_otherwise(load):
    assert load().provider.flags == ["--exclusive", "--mem=0"]
    assert load({"sbatch_flags": "--mem=8G"}).provider.flags == ["--exclusive", "--mem=8G"]
    assert load({"exclusive": False, "gres": "gpu:2"}).provider.flags == ["--gres=gpu:2"]


def test_the_example_is_valid():
    assert specs.from_file(ROOT / "examples" / "slurm.yaml").provider.kind == "slurm"


def test_a_machine_without_slurm_says_so(load, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(BadInput, match="sbatch is not on PATH"):
        open_job(load())


def test_another_jobs_name_cannot_spoil_a_listing():
    def row(*values):
        values += ("(null)",) * (len(slurm.FIELDS) - len(values))
        return "".join(value + slurm.SEPARATOR for value in values)

    listing = "\n".join([row("1", "PENDING", *["N/A"] * 5, "a|b\nc"), row("2", "RUNNING", "None")])
    assert slurm.parse_jobs(listing) == {"2": SlurmJob("2", "RUNNING")}


@pytest.mark.parametrize(
    ("limit", "grace", "lead"), [(DAY, 600, 660), (DAY, 3000, 3060), (600, 600, 150)]
)
def test_a_successor_is_asked_for_and_then_a_node_gets_its_whole_grace(load, limit, grace, lead):
    spec = load(elastic={"max_nodes": 2, "grace": grace})

    def found(left):
        return slurm.finding("node-1", running(limit), spec, limit - left)

    assert found(2 * lead + 1) is None
    assert (found(2 * lead).verdict, found(lead + 1).deadline) == ("release", None)
    assert found(lead).deadline == limit


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"preempted": "5"}, "release"),
        ({"state": "COMPLETING"}, "release"),
        ({"state": "NODE_FAIL"}, "gone"),
        ({"state": ""}, "gone"),
        ({"state": "SUSPENDED", "end": ""}, None),
        ({"limit": "UNLIMITED", "end": "10"}, None),
    ],
)
def test_a_node_that_may_still_be_saving_is_not_gone(load, fields, verdict):
    found = slurm.finding("node-1", running(**fields), load(), 10)
    assert (found and found.verdict) == verdict


@pytest.mark.parametrize(("limit", "lead"), [(DAY, 660), (600, 150)])
def test_most_of_a_short_allocation_is_for_training(load, limit, lead):
    state, end = JobState(adapter=RUN_STEPS), slurm.capacity_end(running(limit))
    assert not provider_status.stop_before_capacity_ends(state, load(), end, limit - lead - 1)
    assert provider_status.stop_before_capacity_ends(state, load(), end, limit - lead)


def test_a_grace_that_the_time_limit_cuts_short_is_flagged(load):
    spec = load({"time_limit": "20m"}, recovery={"stop_timeout": "10m"})
    [warning] = config_warnings.find(spec, spec.provider, None, SlurmClient())
    assert "may take 10 min, but it begins only 5 min before" in warning


@pytest.mark.parametrize(
    ("reason", "fields", "should_resubmit"),
    [
        ("Slurm job 7 must end at its time limit of 24.0 h, which is now", {}, True),
        ("received SIGUSR1", {}, True),
        ("received SIGTERM", {"state": "COMPLETING", "preempted": "5"}, True),
        ("received SIGTERM", {"end": "101"}, True),
        ("received SIGTERM", {"state": "COMPLETING", "reason": "TimeLimit"}, True),
        ("received SIGTERM", {}, False),
        ("received SIGTERM", {"state": "COMPLETING", "end": "100"}, False),
        ("received SIGTERM", {"state": "PENDING", "preempted": "5"}, False),
        ("`regrow stop` was run", {"preempted": "5"}, False),
    ],
)
def test_a_run_goes_on_only_if_slurm_has_stopped_it(reason, fields, should_resubmit):
    ended = ev.JobEnded(outcome="stopped", reason=reason)
    state = JobState(stop=ev.StopRequested(reason=reason), ended=ended)
    assert slurm.should_resubmit(state, running(**fields), 100) == should_resubmit


@pytest.mark.parametrize(
    ("allocated", "provider", "nodes", "used"),
    [
        ("4", {"partition": "gpu"}, 3, True),
        ("1", {}, 1, True),
        ("1", {}, 2, False),
        ("1", {"partition": "gpu"}, 1, False),
        ("4", {"use_allocation": False}, 2, False),
    ],
)
def test_an_allocation_of_one_machine_is_mostly_the_controllers(
    load, allocated, provider, nodes, used
):
    spec = load(provider, nodes=nodes)
    assert slurm.is_node_allocation(running(nodes=allocated), spec, spec.provider) == used


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"gres": "gres:gpu:8"}, "--gres=gpu:8"),
        ({"gres": "gres/gpu:h100=8,gres/nvme:1"}, "--gres=gpu:h100:8,nvme:1"),
        ({"gres_in_all": "gres:gpu:h100:16"}, "--gpus-per-node=h100:4"),
    ],
)
def test_a_replacement_gets_the_allocations_gpus(fields, flag):
    assert slurm.flags_like(running(nodes="4", **fields), 1) == ["--nodes=1", flag]


def test_each_machines_gres_is_read_from_a_jobs_details():
    details = """JobId=7 JobName=x
   JOB_GRES=gpu:h100:20
     Nodes=n[1-2] CPU_IDs=0-95 Mem=0 GRES=gpu:h100:8(IDX:0-7),nvme(CNT:2)
     Nodes=n3 CPU_IDs=0-3,8 Mem=4096 GRES=gpu:h100:4(IDX:0,2-4)
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=
   MinCPUsNode=1"""
    assert slurm.parse_gres(details) == {"n[1-2]": "gpu:h100:8,nvme:2", "n3": "gpu:h100:4"}


def test_a_nodes_config_keeps_its_stored_keys():
    controller = {"url": "wss://127.0.0.1:1", "certificate": "c", "token": "t", "epoch": 1}
    spec = {"name": "job", "command": ["train.py"]}
    stored = {"slurm_job": "7", "host": "a", "node": "node-1", "dial": controller, "spec": spec}
    config = SlurmNodeConfig.model_validate(stored)
    assert config.controller.token == "t"
    assert config.model_dump().keys() == {*stored, "in_allocation"}
