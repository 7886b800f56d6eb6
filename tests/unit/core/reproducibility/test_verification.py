"""What `regrow verify` runs, and what it makes of two runs' records."""

import math

import pytest

from regrow.core.config.spec import JobSpec
from regrow.core.reproducibility import verification
from regrow.core.reproducibility.verification import (
    StepRecord,
    TensorSummary,
    VerifyRun,
    first_difference,
)

ON_AWS = {"kind": "ec2", "launch_template": "a", "bucket": "team-bucket"}
LR = "optimizer.param_groups.0.lr"


def run(at=None, *, tolerance=0.0, numbers=None, weight=1.0, bias=1.0):
    """Six steps, with a recovery before the third, a resize before the fifth, and changes `at`."""

    def record(step):
        changed = at is not None and step >= at
        values = {"model.weight": (100, weight), "model.bias": (10, bias)}
        tensors = {
            name: (size, value if changed else 1.0) for name, (size, value) in values.items()
        }
        return StepRecord(
            step=step,
            ranks=1 if at is not None and step >= 5 else 2,
            resumed=at is not None and step >= 3,
            tolerance=tolerance,
            numbers={LR: 0.1, "loss": 2.0, "run.state.best": math.nan}
            | (numbers if changed and numbers else {}),
            tensors={
                name: TensorSummary(size=size, sha256=repr(value), sample=[value, -math.inf])
                for name, (size, value) in tensors.items()
            },
        )

    return [StepRecord.model_validate_json(record(step).model_dump_json()) for step in range(7)]


@pytest.mark.parametrize(
    ("at", "changes", "value", "cause"),
    [
        (
            0,
            {"weight": 2.0},
            "`model.weight` holds 2 where the undisturbed run has 1",
            "manual_seed",
        ),
        (2, {"numbers": {"loss": 2.5}}, "`loss` is 2.5, and 2 in", "does not repeat itself"),
        (3, {"numbers": {LR: 0.2}, "weight": 2.0}, f"`{LR}` is 0.2", "learning rate follows"),
        (4, {"bias": 1 + 1e-7}, "`model.bias` holds 1.0000001", "does not restore"),
        (4, {"numbers": {"run.state.best": 1}}, "is 1, and nan in", "does not restore"),
        (5, {"numbers": {LR: 0.05}}, f"`{LR}` is 0.05", "from 2 ranks to 1"),
    ],
)
def test_the_first_difference_is_named_with_its_cause(at, changes, value, cause):
    found = first_difference(run(), run(at, **changes))
    assert found.step == at
    assert value in found.values[0]
    assert cause in found.cause


@pytest.mark.parametrize(
    ("changes", "agrees"),
    [
        ({"weight": 1 + 1e-5, "numbers": {"loss": 2 + 1e-5}}, True),
        ({"bias": 1.5}, True),
        ({"weight": 1.01}, False),
        ({"weight": math.nan}, False),
        ({"numbers": {"loss": 2.01}}, False),
        ({"numbers": {LR: 0.10001}}, False),
    ],
)
def test_rounding_is_allowed_only_where_another_reduces(changes, agrees):
    assert first_difference(run(), run(3, **changes))
    found = first_difference(run(tolerance=1e-3), run(3, tolerance=1e-3, **changes))
    assert (found is None) == agrees


def test_a_clock_in_the_state_is_no_difference_but_an_earlier_end_is():
    assert first_difference(run(), run(1, numbers={"run.state.seconds": 0.3})) is None
    assert first_difference(run(), run(9)[:-2]).step == 5


@pytest.mark.parametrize("steps", range(verification.MIN_STEPS, 14))
def test_steps_come_before_between_and_after_the_disturbances(steps):
    disturbed = VerifyRun(folder="calm", steps=20).disturbed("folder", steps, resizes=True)
    assert 1 < disturbed.lose_in < disturbed.resize_after < steps


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"nodes": 3}, (3, None)),
        ({"nodes": 4, "elastic": {"sizes": [1, 2, 4, 8]}}, (4, 2)),
        ({"nodes": 2, "elastic": {"min_nodes": 2, "max_nodes": 5}}, (3, 2)),
        ({"nodes": 64, "provider": ON_AWS}, (2, None)),
        ({"nodes": 64, "provider": ON_AWS, "elastic": {"min_nodes": 32}}, (2, 1)),
    ],
)
def test_a_verify_run_is_local_and_shares_no_location_with_its_job(fields, sizes):
    places = {"checkpoints": {"path": "s3://team-bucket/a"}, "metrics": {"tensorboard": "runs"}}
    spec = JobSpec(name="job", command=["train.py"], **places, **fields)
    chosen = verification.sizes_for(spec)
    assert chosen == sizes
    job = verification.job_for(spec, "other", VerifyRun(folder="folder", steps=4), chosen)
    assert (job.provider.kind, job.checkpoints.path, job.metrics.sinks) == ("local", None, [])
    assert JobSpec.model_validate_json(job.model_dump_json()).nodes == sizes[0]


@pytest.mark.parametrize(("at", "first"), [(1, None), (3, 3), (5, None)])
def test_a_found_number_counts_between_the_fault_and_the_resize(at, first):
    expected = [
        one.model_copy(update={"numbers": one.numbers | {"script.best": 1}}) for one in run()
    ]
    disturbed = [
        one.model_copy(update={"numbers": one.numbers | {"script.best": 1 + (one.step >= at)}})
        for one in run(at)
    ]
    found = first_difference(expected, disturbed)
    assert (found and found.step) == first


def test_after_a_resize_a_protected_script_owes_only_its_state_and_its_schedule():
    def differs(records):
        found = first_difference(run(), records, protected=True)
        return found and (found.step, found.cause)

    other_dropout = run(5, weight=2.0, numbers={"loss": 2.5})
    assert not differs(other_dropout)
    assert "the length of its schedule" in differs(run(5, numbers={LR: 0.05}))[1]
    assert "regrow.protect" in differs(run(4, weight=2.0))[1]
    for weights, step in ((run(9), None), (run(4, weight=2.0), 4)):
        loaded = weights[4].model_copy(update={"restored": True, "resumed": True, "ranks": 1})
        found = differs([*other_dropout[:5], loaded, *other_dropout[5:]])
        assert (found and found[0]) == step


@pytest.mark.parametrize(("divides", "resized"), [(12, 3), (8, 2), (0, None)])
def test_the_resize_is_to_a_size_that_the_script_can_take(divides, resized):
    spec = JobSpec(name="job", command=["train.py"], nodes=4, elastic={"min_nodes": 1})
    assert verification.narrowed(verification.sizes_for(spec), spec, divides) == (4, resized)
