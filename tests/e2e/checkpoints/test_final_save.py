"""A job succeeds, or counts as stopped, only if its last step is stored."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import without_prefect
from harness import ENDLESS, assert_same, undisturbed, wait_for
from regrow.core.common.adapters import RUN_STEPS
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.events import SUSPENDED
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState, MembershipState
from regrow.core.job.status import state_of
from regrow.core.recovery import decisions
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.training.checkpoint.disk import checkpoint_folder
from sharding import assert_checkpoint, sharded_job

BRIEF = {"stop_timeout": 8}
OWN_LOOP = """
import pathlib, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, regrow

dist.init_process_group("gloo")
dcp.save({"w": torch.zeros(3)}, storage_writer=regrow.storage_writer(1))
while not pathlib.Path("go").exists():
    time.sleep(0.05)
dcp.save({"w": torch.ones(3)}, storage_writer=regrow.storage_writer(2))
"""
EARLY_RETURN = """
import torch, regrow

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    samples = torch.utils.data.TensorDataset(torch.ones(8, 1))
    data = run.data(samples, global_batch=2, micro_batch=2)
    for step in run.steps(100, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for (x,) in step.micro_batches():
            if step.number == 6:
                return
            step.backward(model(x).mean())
        optimizer.step()
train()
"""


def break_store(job):
    """Once the first checkpoint is there. Returns what repairs it."""
    job.until_event("checkpoint_saved")
    (fence := job.folder / "checkpoints" / ".fence").unlink()
    fence.mkdir()
    return fence.rmdir


@pytest.fixture
def start(bare_site, monkeypatch):
    """With no Prefect, and with no claim that the job succeeds."""
    (temporary := bare_site.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    controllers = []

    def start(job):
        controllers.append(Controller(open_job(specs.from_file(Path(f"{job.name}.yaml")))))
        without_prefect._start(without_prefect._control, controllers[-1])
        return controllers[-1]

    yield start
    for controller in controllers:
        controller.close()


def ending_of(controller):
    wait_for(controller.closed.is_set, "the job's end")
    return controller.state.ended


@pytest.mark.extended
def test_the_result_is_held_until_the_store_is_repaired(bare_site, start):
    job = bare_site.trainer(ENDLESS, nodes=2)
    controller = start(job)
    repair = break_store(job)
    job.until_training()
    (job.out / "finish").touch()
    status = job.until(lambda now: now["state"] == "waiting")
    assert "could not be saved: IsADirectoryError" in status["reason"]
    repair()
    ended = ending_of(controller)
    assert (ended.outcome, job.checkpoints()) == ("succeeded", [1, ended.step])
    job.assert_undisturbed_result()


@pytest.mark.extended
def test_a_sharded_result_goes_to_another_place_and_the_job_fails(bare_site, start):
    job = sharded_job(bare_site, ENDLESS, nodes=2, recovery=BRIEF)
    controller = start(job)
    break_store(job)
    job.until_training()
    (job.out / "finish").touch()
    ended = ending_of(controller)
    [rescued] = job.folder.glob("output/rescued-checkpoints/step-*")
    assert (ended.outcome, rescued.name) == ("failed", f"step-{ended.step:08d}")
    assert f"It is in {rescued} instead" in ended.reason
    assert_checkpoint(rescued, job.options)
    said = bare_site.regrow("export", "job", "-o", "model.safetensors", code=1).stderr
    assert f"newest checkpoint is of step 1. Export {rescued}" in said
    assert not Path("model.safetensors").exists()


@pytest.mark.extended
def test_a_stop_that_cannot_save_fails_and_names_the_place_of_the_state(bare_site, start):
    job = bare_site.trainer(ENDLESS, nodes=2, recovery=BRIEF)
    controller = start(job)
    break_store(job)
    job.until_training()
    (job.folder / "output").mkdir(exist_ok=True)
    (job.folder / "output/rescued-checkpoints").touch()
    said = bare_site.regrow("stop", "job", code=1).stderr
    [rescued] = bare_site.folder.glob("tmp/regrow-job-*/step-*")
    assert f"It is in {rescued} instead" in said
    assert ending_of(controller).outcome == "failed"
    snapshot = checkpoint_folder.load(rescued)
    assert snapshot.step == controller.meter.latest.step
    for name, weight in undisturbed({"steps": snapshot.step})["model"].items():
        assert_same(snapshot.tensors[f"model.{name}"], weight)


@pytest.mark.extended
def test_the_last_save_of_a_script_with_its_own_loop_is_held_too(bare_site, start):
    job = bare_site.script(OWN_LOOP)
    controller = start(job)
    repair = break_store(job)
    Path("go").touch()
    job.until(lambda now: now["state"] == "waiting")
    repair()
    assert ending_of(controller).outcome == "succeeded"
    found = {"w": torch.zeros(3)}
    dcp.load(found, checkpoint_id=job.folder / "checkpoints/step-00000002", no_dist=True)
    assert found["w"].tolist() == [1, 1, 1]


@pytest.mark.extended
def test_a_function_that_returns_in_mid_step_has_its_last_whole_step_stored(bare_site):
    without_prefect.run(job := bare_site.script(EARLY_RETURN))
    snapshot = checkpoint_folder.load(max(job.folder.glob("checkpoints/step-*")))
    assert (snapshot.step, snapshot.tensors["model.weight"].item()) == (5, -5)


@pytest.mark.extended
def test_a_result_that_s3_refuses_is_waited_for_and_then_kept_elsewhere(
    aws, bare_site, start, monkeypatch
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    aws.fail(
        "PutObject",
        "AccessDenied",
        403,
        when=lambda call: "step-00000004" in call.params["Keys"][0],
    )
    job = bare_site.trainer(
        {"steps": 4}, checkpoints={"path": "s3://team-bucket/a"}, recovery=BRIEF
    )
    ended = ending_of(start(job))
    assert job.values("checkpoint_failed", "stage")[-2:] == ["retrying", "given_up"]
    rescued = job.folder / "output/rescued-checkpoints/step-00000004"
    assert (ended.outcome, checkpoint_folder.load(rescued).step) == ("failed", 4)
    assert f"It is in {rescued} instead" in ended.reason


def saved(step):
    return ev.CheckpointSaved(step=step, path="p", seconds=0)


def after(*events):
    state = JobState(
        phase="training", membership=MembershipState(members=("a",)), adapter=RUN_STEPS
    )
    for event in events:
        state = apply(state, event)
    return state


FAILED = ev.CheckpointFailed(step=9, error="full")
FINISHED = ev.WorkerFinished(generation=0, rank=0)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([saved(1), FAILED], "failed"),
        ([FAILED], "failed"),
        ([FAILED, saved(5)], "failed"),  # an upload that was under way
        ([FAILED, saved(9)], "succeeded"),
        ([saved(12), FAILED], "succeeded"),
    ],
)
def test_only_a_checkpoint_of_that_step_or_a_later_one_makes_up_for_a_failed_save(events, outcome):
    spec = JobSpec.model_construct()
    assert decisions.decide(after(*events, FINISHED), spec, 0).outcome == outcome
    stopped = decisions.final_event(after(*events, ev.StopRequested(reason="asked")))
    assert stopped.outcome == ("stopped" if outcome == "succeeded" else "failed")


@pytest.mark.parametrize("stop", [{"reason": "asked", "force": True}, {"reason": SUSPENDED}])
def test_a_forced_stop_and_a_suspension_stay_stops(stop):
    assert decisions.final_event(after(FAILED, ev.StopRequested(**stop))).outcome == "stopped"


def test_the_job_waits_only_while_its_writer_does():
    held = after(FAILED.model_copy(update={"stage": "retrying"}))
    anew = apply(held, ev.GenerationStarted(generation=1, procs_per_node=1, reason=""))
    states = [state_of(one, controlled=True) for one in (after(FAILED), held, anew)]
    assert states == ["training", "waiting", "starting"]
