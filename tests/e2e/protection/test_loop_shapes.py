"""`regrow.protect` in nested loops, phases and layouts, with a fault at each awkward point."""

import json

import pytest
import torch
from safetensors.torch import load_file

from disturbed import under_torchrun
from harness import SCRIPTS, assert_same

pytestmark = pytest.mark.extended


def run_with_faults(site, script, options, faults, **fields):
    (out := site.folder / "out").mkdir()
    job = site.job([SCRIPTS / script, json.dumps(options), out], **fields)
    job.run()
    assert {path.name.removeprefix("fired-") for path in out.glob("fired-*")} == set(faults)
    return job, out


def run_layout(site, faults, ranks=2, options=(), **fields):
    """Return the job, once its weights have been compared with torchrun's."""
    options, script = dict(options), "protected_layouts.py"
    job, out = run_with_faults(site, script, options | {"faults": faults}, faults, **fields)
    calm = under_torchrun(site, [SCRIPTS / script, json.dumps(options)], ranks)
    assert_same(torch.load(out / "result.pt"), torch.load(calm / "result.pt"), exact=ranks == 2)
    return job


def test_nested_loops_and_phases_end_as_under_torchrun_wherever_a_rank_dies(site):
    kills = {
        **{"backward 0.1": 1, "update 0.4": 0, "set-up 1": 1, "backward 0.7": 1},
        **{"validation 0 16": 0, "epilogue 0": 1, "prologue 1": 0, "backward 1.5": 1},
        **{"update 2.8": 0, "epilogue 2": 1, "between phases": 1, "distilling 12": 0},
        **{"validation in a step 16": 1, "distilling 18": 0, "the end": 0},
    }
    job, out = run_with_faults(site, "tangled_loops.py", kills, kills, nodes=2)
    calm = under_torchrun(site, [SCRIPTS / "tangled_loops.py", "{}"])
    for name in ("result-0.json", "result-1.json"):
        assert (out / name).read_text() == (calm / name).read_text()
    assert set(job.values("recovered", "steps_redone")) <= {0, 1}
    assert "Traceback" not in (job.folder / "workers.log").read_text()


def test_large_values_held_gradients_and_chosen_data_come_through_faults(site):
    kills = {"0.6": 1, "1.5": 0, "2.0": 1}
    job, out = run_with_faults(site, "carried_values.py", kills, kills, nodes=2)
    calm = under_torchrun(site, [SCRIPTS / "carried_values.py", "{}"])
    for name in ("result-0.pt", "result-1.pt"):
        assert_same(torch.load(out / name), torch.load(calm / name))
    assert job.values("state_restored", "step")[:3] == [0, 4, 12]


def test_two_ranks_on_one_node_recover_from_each_other_and_a_break_ends_the_job(site):
    faults = {"forward 3": 0, "update 5": 1, "nan 7": 1, "update 9": 0}
    job = run_layout(site, faults, options={"break_at": 9}, nodes=1, procs_per_node=2)
    # One more may follow, if the node that made NaN is swapped before the script has ended.
    assert job.values("state_restored", "step")[:5] == [0, 2, 4, 6, 8]
    assert job.verdicts()[2][0] == "nonfinite"
    site.regrow("export", "job", "-o", "model.safetensors")
    exported = load_file(site.folder / "model.safetensors")
    assert_same(exported, torch.load(site.folder / "out" / "result.pt"))


def test_a_sharded_model_resumes_from_its_snapshots(site):
    every = {"snapshot_every": "1 step"}
    faults = {"forward 5": 0, "update 8": 1}
    job = run_layout(site, faults, options={"layout": "fsdp"}, nodes=2, checkpoints=every)
    assert set(job.values("state_restored", "rung")) <= {"new", "memory", "in-process"}


@pytest.mark.soak
def test_a_partitioned_optimizer_resumes_from_its_snapshots(site):
    every = {"snapshot_every": "1 step"}
    run_layout(site, {"update 8": 1}, options={"layout": "zero"}, nodes=2, checkpoints=every)


@pytest.mark.soak
def test_four_ranks_undo_an_update_from_their_parts(site):
    faults = {"update 3": 0, "forward 6": 3, "update 9": 2}
    job = run_layout(site, faults, ranks=4, nodes=2, procs_per_node=2)
    assert job.values("state_restored", "step") == [0, 2, 5, 8]


SETUP = """
import itertools, random, torch, torch.distributed as dist, regrow
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
guard = regrow.protect(model=model, optimizer=optimizer)
"""


@pytest.mark.parametrize(
    ("loop", "error"),
    [
        pytest.param(
            "for _ in guard.loop(range(3)):\n"
            "    model(torch.ones(2) * dist.get_rank()).sum().backward()\n"
            "    optimizer.step()",
            "`Linear` differs between the ranks",
            id="no DDP",
        ),
        pytest.param(
            "for _ in guard.loop(range(3)):\n"
            "    model(torch.ones(2)).sum().backward()\n"
            "    torch.optim.Adam(model.parameters()).step()",
            "by a Adam that was made after its protection began",
            id="unlisted optimizer",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_a_loop_that_could_not_be_restored_is_refused_before_a_step_counts(site, loop, error):
    job = site.script(SETUP + loop, nodes=2)
    result = job.run(code=2)
    assert error in result.stdout + result.stderr
    assert not job.checkpoints()
