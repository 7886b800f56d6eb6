"""The rules for a script's own code, and for the steps and the batch of its own loop."""

import ast
import os
import shutil
from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from harness import FIXTURES, ROOT
from regrow.core.common.adapters import OWN_LOOP, RUN_STEPS
from regrow.core.config.spec import JobSpec
from regrow.core.health import hangs, stacks
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.protocol.messages import StepsSeen
from regrow.core.protocol.vitals import RankVitals, VitalsTracker, WatchdogReport
from regrow.core.recovery import batch_size, placement, reports, resume_step, scaling
from regrow.infra.controller.step_history import StepHistory
from regrow.infra.state.home import JobFolder
from regrow.training.health.step_counter import StepCounter
from simulation.scenario import Scenario

SPEC = JobSpec(name="job", command=["t.py"], nodes=2)


@pytest.fixture(scope="module")
def state():
    api = Scenario(2, 0).run_for(20).state
    generation = replace(api.generation, reports_steps=False, restored=None)
    return replace(
        api,
        adapter=OWN_LOOP,
        generation=generation,
        progress=replace(api.progress, step=0, checkpoint=None),
    )


def rank(number, seconds, since_own_code=None, idle=None, **watchdog):
    times = {"stalled": seconds, "unmoved": seconds, "idle": seconds if idle is None else idle}
    watchdog = WatchdogReport(**{"progress": 0, "looping": True, "place": "t.py:7", **watchdog})
    return RankVitals(rank=number, watchdog=watchdog, since_own_code=since_own_code, **times)


@pytest.mark.parametrize("adapter", [OWN_LOOP, RUN_STEPS])
@pytest.mark.parametrize(
    ("seconds", "since_own_code", "timeout", "hung"),
    [
        (11, None, "auto", True),
        (299, 0, "auto", False),
        (301, 0, "auto", True),
        (60, 1, "auto", False),  # it has only just gone on to a forward pass
        (60, 11, "auto", True),
        (21, 0, 20, True),
    ],
)
def test_own_code_gets_five_minutes(state, adapter, seconds, since_own_code, timeout, hung):
    spec = JobSpec(name="job", command=["t.py"], health={"hang_timeout": timeout})
    ranks = [rank(0, seconds, since_own_code), rank(1, seconds, waiting=True)]
    assert bool(hangs.judge(replace(state, adapter=adapter), spec, ranks, 0.1)) == hung


def test_a_pause_is_dated_by_its_last_sighting():
    tracker = VitalsTracker(0)
    for second in range(20):
        tracker.add_report(WatchdogReport(progress=7, stack="here", own_code=second < 15), second)
    assert tracker.vitals(0, 19).idle_in_training == 5


@pytest.mark.parametrize(
    ("last", "hung"),
    [
        (rank(0, 299, 0), False),
        (rank(0, 301, 0), True),
        (rank(0, 9999, 0, idle=0), False),
        (rank(0, 11), True),
        (rank(0, 11, 11, looping=False, exiting=True), True),
        (rank(0, 9999, idle=0, looping=False, exiting=True), False),
    ],
)
def test_the_last_rank_is_found_unless_it_works(state, last, hung):
    assert not hangs.judge(state, SPEC, [rank(0, 9999, 0), rank(1, 9999, 0)], 0.1)
    state = apply(state, ev.WorkerFinished(generation=state.generation.number, rank=1))
    assert bool(hangs.judge(state, SPEC, [last], 0.1)) == hung


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ('File "/p/t.py", line 3 in upload', True),
        ('File "/lib/torch/serialization.py", line 3 in save', True),
        ('File "/lib/torch/nn/modules/module.py", line 3 in _call_impl', False),
        ('File "/lib/torch/autograd/graph.py", line 3 in _engine_run_backward', False),
        ('File "/lib/torch/optim/adam.py", line 3 in step', False),
    ],
)
def test_which_frames_are_the_script_s_own(line, own):
    assert stacks.is_own_code(stacks.from_dump(['File "t.py", line 1 in <module>', line])) == own


@pytest.mark.parametrize(
    ("seen", "step"),
    [
        ({"first_fingerprint": 12}, 2),
        ({"first_fingerprint": 12, "optimizer_step": 0}, 2),  # only the weights were saved
        ({"first_fingerprint": 13, "optimizer_step": 4}, 4),  # they have stood still
        ({"first_fingerprint": 99, "optimizer_step": 3}, 3),
        ({"first_fingerprint": 99, "has_optimizer_state": True}, 5),
        ({"first_fingerprint": 99}, 0),
    ],
)
def test_where_a_script_has_resumed(state, seen, step):
    seen = StepsSeen(generation=state.generation.number, made=1, **seen)
    known = {1: 11, 2: 12, 3: 13, 4: 13}
    began = resume_step.infer_first_step(
        replace(state, progress=replace(state.progress, sees_steps=True)), seen, known, 5
    )
    assert (began.step, began.reached) == (step, 5)


def test_fingerprints_last_from_run_to_run(state):
    (folder := JobFolder("job")).path.mkdir(parents=True)
    shutil.copy(FIXTURES / "fingerprints-1.json", folder.path / "fingerprints.json")
    seen = StepsSeen(
        generation=state.generation.number, made=2, first_fingerprint=3411, fingerprints=[7, 8]
    )
    history = StepHistory(folder)
    assert history.progress(apply(state, history.beginning(state, seen)), seen).step == 4
    history.save()
    later = seen.model_copy(update={"first_fingerprint": 8})
    assert StepHistory(folder).beginning(state, later).step == 4


class Wrapping(torch.optim.SGD):
    def step(self):
        return super().step()


class Sent(list):
    send = list.append


def test_a_step_counts_once_however_many_optimizers_it_has(monkeypatch):
    monkeypatch.setitem(os.environ, "RANK", "0")
    layers = [torch.nn.Linear(2, 2) for _ in range(3)]
    kinds = torch.optim.Adam, torch.optim.SGD, Wrapping
    optimizers = [kind(layer.parameters()) for kind, layer in zip(kinds, layers, strict=True)]
    counter = StepCounter(sent := Sent())
    try:
        get_optimizer_state_dict(layers[0], optimizers[0])
        for _ in range(500):
            (model := torch.nn.Sequential(*layers)).zero_grad()
            (model(torch.randn(2)) - torch.randn(2)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        counter.flush()
    finally:
        for hook in counter.hooks:
            hook.remove()
    assert (sent[-1].made, sent[-1].optimizer_step) == (500, 0)
    assert len({one for message in sent for one in message.fingerprints}) == 500


@pytest.mark.parametrize(
    ("source", "sizing"),
    [
        ((ROOT / "examples/hf_trainer.py").read_text(), "by rank"),
        ((ROOT / "examples/lightning_trainer.py").read_text(), "by rank"),
        ("total = 8 * accelerator.num_processes; accelerator.backward(loss)", "by rank"),
        ("args.world_size = 2; loss /= args.world_size; n // args.bs; loss.backward()", "by rank"),
        ("n = int(os.environ['WORLD_SIZE']); accumulation //= n", "divided"),
        ("batch = int(args.batch / dist.get_world_size())", "divided"),
        ("Accelerator(split_batches=True)", "divided"),
        ("from regrow import elastic_event_detected", "elastic"),
        ("batch = os.environ['REGROW_MICRO_BATCH']", "elastic"),
        ("import library; library.main()", "unknown"),
    ],
    ids=range(10),
)
def test_what_the_source_says_of_the_batch(source, sizing):
    assert batch_size.sizing([ast.parse(source)]) == sizing


@pytest.mark.parametrize(
    ("now", "same"),
    [((2, 16), True), ((3, 11), True), ((2, 8), False), ((5, 8), False), ((3, 10), False)],
)
def test_which_batches_are_that_of_four_ranks_with_eight_samples(now, same):
    assert batch_size.is_same((4, 8), now) == same


def test_a_pinned_job_resumes_at_its_size_unless_nodes_has_changed(state):
    spec = JobSpec(name="job", command=["t.py"], nodes=3, elastic={"max_nodes": 4})
    state = replace(
        apply(state, batch_size.pin(2)), progress=replace(state.progress, own_steps=True)
    )
    assert (scaling.min_size(state, spec), scaling.target_size(state, spec)) == (2, 2)
    again = apply(state, state.started)
    assert scaling.next_size(again, spec) == 2
    assert "would change the script's batch" in placement.place(again, spec, 0).reason
    assert scaling.next_size(apply(state, state.started.model_copy(update={"nodes": 3})), spec) == 3


ELASTIC = JobSpec(name="job", command=["t.py"], nodes=2, elastic={"max_nodes": 8})


def test_a_protected_job_takes_only_sizes_that_divide_its_batch(state):
    state = apply(state, batch_size.declare(2, procs_per_node=2, max_world_size=12))
    assert scaling.limited_to(state, ELASTIC) == [1, 2, 3, 6]
    assert [scaling.fit(state, ELASTIC, nodes) for nodes in (0, 1, 4, 5, 8)] == [0, 1, 3, 3, 6]
    assert scaling.target_size(state, ELASTIC) == 6
    assert "takes 6 of the 8 nodes" in scaling.why_no_more(state, ELASTIC)
    assert scaling.why_unusable(state, ELASTIC, 3) is None
    assert "divides 6, so its sizes are 1, 2, 3, 6" in scaling.why_unusable(state, ELASTIC, 4)
    asked_earlier = apply(state, ev.ScaleRequested(nodes=5, reason=""))
    assert scaling.target_size(asked_earlier, ELASTIC) == 3


def test_a_protected_job_waits_rather_than_shrink_to_a_size_that_changes_its_batch(state):
    spec = JobSpec(name="job", command=["t.py"], nodes=3, elastic={"min_nodes": 2, "max_nodes": 3})
    state = apply(state, batch_size.declare(3, 1, 3))
    assert len(state.live_members()) == 2
    saved = replace(state, generation=replace(state.generation, saved=True))
    assert (
        "minimum of 3 nodes; the script keeps its batch" in placement.place(saved, spec, 0).reason
    )


def test_a_worker_overrules_the_guess_from_the_source_and_may_change_its_mind(state):
    guess, pinned = batch_size.pin(2, provisional=True), batch_size.declare(2, 1, None)
    divides = batch_size.declare(2, 1, 4)
    limits = []
    for report in (guess, divides, guess, batch_size.declare(4, 1, 4), pinned, batch_size.pin(0)):
        if recorded := reports.worth_recording(state, state.members[0], report):
            state = apply(state, recorded)
            limits.append(scaling.limited_to(state, ELASTIC))
    assert limits == [[2], [1, 2, 4], [2]]


@pytest.mark.parametrize(
    ("changes", "limit"),
    [({}, [1, 2, 4]), ({"nodes": 4}, [1, 2, 4]), ({"nodes": 3}, []), ({"fresh": True}, [])],
)
def test_a_run_that_resumes_keeps_to_the_declared_sizes(state, changes, limit):
    state = apply(state, batch_size.declare(2, 1, 4))
    again = apply(state, state.started.model_copy(update=changes))
    assert scaling.limited_to(again, ELASTIC) == limit
