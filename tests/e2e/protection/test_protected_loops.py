"""Scripts under `regrow.protect` lose at most a step to a fault, and end as under torchrun."""

import pytest

from disturbed import DisturbedJob, kills, under_torchrun
from elasticity import NEVER
from harness import SCRIPTS, read_lines

KILL_NODE_0, KILL_WORKER_1, KILL_WORKER_0, KILL_NODE_1 = kills(4, seed=0)


def run_both(site, name, faults, steps, *, exact=True, **fields):
    command = [SCRIPTS / f"protected_{name}.py", steps]
    job = DisturbedJob(site, command, **fields).run(faults, steps)
    calm = under_torchrun(site, command)
    job.assert_result_of(calm, exact=exact)
    assert job.notes()[-1]["step"] == steps
    return job, calm


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("gpt", [KILL_NODE_0, ("hang", 1), ("stop", None), KILL_WORKER_0]),
        pytest.param("gan", [KILL_WORKER_1, KILL_NODE_0, KILL_WORKER_0], marks=pytest.mark.soak),
        ("accelerate", [KILL_WORKER_0, KILL_WORKER_1, KILL_NODE_1]),
        pytest.param(
            "fabric", [KILL_WORKER_1, KILL_WORKER_0, KILL_WORKER_1], marks=pytest.mark.soak
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_script_ends_in_the_bits_that_it_has_under_torchrun(site, name, faults):
    health = {"hang_timeout": 3} if ("hang", 1) in faults else {}
    run_both(site, name, faults, 60, health=health)


def samples_by_step(notes):
    samples = {}
    for note in notes:
        samples.setdefault(note["step"], set()).update(note["samples"])
    return samples


@pytest.mark.extended
def test_two_phases_keep_each_step_s_samples_through_kills_and_resizes(site):
    faults = [KILL_WORKER_0, ("resize", 1), ("resize", 2), KILL_WORKER_1]
    elastic = {"min_nodes": 1, **NEVER}
    job, calm = run_both(site, "phases", faults, 80, exact=False, elastic=elastic)
    assert job.job.sizes() == [(2, 1), (1, 2)]
    assert samples_by_step(job.notes()) == samples_by_step(read_lines(calm / "steps.jsonl"))


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["gpt", "gan", "accelerate", "fabric", "phases"])
def test_twenty_kills_at_random_moments_change_no_bit(site, name):
    run_both(site, name, kills(20, seed=name), 200, seed=name, spares=1)
