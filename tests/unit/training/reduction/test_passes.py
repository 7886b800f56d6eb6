"""Parameters beside the model, several passes in a step, and collectives in the forward pass."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import forward_collectives
import passes
import regrow
from harness import on_ranks
from regrow.core.common.errors import BadInput, Diverged
from regrow.training.health.numerics_checker import MAX_SKIPPED


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [passes.Gan, passes.Ppo, passes.TwoLosses, passes.Lbfgs])
def test_passes_give_what_plain_torch_gives_for_the_whole_batch(kind, stream):
    found = passes.train(kind, stream=stream)
    torch.testing.assert_close(found, passes.without_regrow(kind), rtol=0, atol=1e-9)


def test_each_pass_has_the_same_batches_and_other_random_numbers():
    @regrow.resilient
    def train(run):
        step = next(passes.steps_of(run, passes.Loop(passes.plain), 1, stream=True))
        with torch.no_grad():
            return [[(x.tolist(), torch.rand(())) for x in step.micro_batches()] for _ in range(2)]

    for (x, noise), (again, other) in zip(*train(), strict=True):
        assert x == again
        assert noise != other


def test_a_gradient_that_an_optimizer_has_applied_is_not_applied_again():
    class Twice(passes.Loop):
        def body(self, step):
            super().body(step)
            super().body(step)

    class NeverCleared(passes.Loop):
        def body(self, step):
            for _ in range(2):
                self.one_pass(step)
                self.optimizer.step()

    assert torch.equal(passes.train(NeverCleared), passes.train(Twice))


def test_a_pass_that_always_makes_nan_fails_the_job_though_the_other_is_sound():
    @regrow.resilient
    def train(run):
        loop = passes.Gan(passes.plain)
        for step in passes.steps_of(run, loop, MAX_SKIPPED + 1, stream=False):
            loop.body(passes.Troubled(step, 0, run.output_dir, {str(step.number): "nan"}))

    with pytest.raises(Diverged, match=f"step {MAX_SKIPPED + 1} made NaN"):
        train()


def test_a_parameter_that_comes_too_late_to_be_reduced_is_refused():
    class Unfrozen(passes.GroupsAddedLater):
        def loss(self, x):
            self.net.requires_grad_(True)
            return super().loss(x)

    class Added(passes.GroupsAddedLater):
        def body(self, step):
            self.one_pass(step)
            self.optimizer.add_param_group({"params": list(self.head.parameters())})
            self.optimizer.step()

    for kind, said in ((Unfrozen, "was unfrozen"), (Added, "was added")):
        with pytest.raises(BadInput, match=said):
            passes.train(kind)


def test_a_wrapped_head_beside_a_plain_model_is_refused():
    class WrappedHead(passes.Loop):
        def prepare(self):
            self.wrapper = DistributedDataParallel(self.head)

    with pytest.raises(BadInput, match="a trained Linear is inside a DDP wrapper"):
        passes.train(WrappedHead)


def test_every_loop_has_the_same_bits_on_three_ranks_and_agrees_under_ddp_and_fsdp():
    on_ranks(3, passes.check_on_ranks, [one.tolist() for one in passes.with_noise()])


def test_a_collective_in_the_forward_pass_gives_ddp_s_result_or_is_refused_at_once():
    on_ranks(2, forward_collectives.main)
