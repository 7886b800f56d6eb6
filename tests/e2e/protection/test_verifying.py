"""`regrow verify` on scripts that keep their own loop."""

import pytest

from harness import ROOT

EXAMPLES = ROOT / "examples"

FORGETFUL = """
import torch, torch.distributed as dist, regrow
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
guard = regrow.protect(model=model, optimizer=optimizer)
for _ in guard.loop(range(1000)):
    optimizer.param_groups[0]["lr"] = 0.005 if regrow.resuming() else 0.01
    optimizer.zero_grad()
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
"""


@pytest.mark.extended
def test_a_protected_loop_agrees_through_lost_nodes_and_a_resize(site):
    site.job([EXAMPLES / "protected_loop.py"], nodes=2, elastic={"min_nodes": 1})
    said = site.regrow("verify", "job.yaml", "--steps", 6).stdout
    assert "a resize to 1 node after step 4" in said
    assert "The runs agree" in said


@pytest.mark.soak
@pytest.mark.parametrize("name", ["hf_trainer", "lightning_trainer"])
def test_a_framework_s_example_agrees(site, name):
    said = site.regrow("verify", EXAMPLES / f"{name}.yaml", "--steps", 6).stdout
    assert "The runs agree bit for bit in all 6 steps" in said


@pytest.mark.soak
def test_a_rate_that_does_not_survive_a_recovery_is_found(site):
    site.script(FORGETFUL, nodes=2)
    said = site.regrow("verify", "job.yaml", "--steps", 6, code=1).stdout
    assert "`optimizer.param_groups.0.lr` is 0.005, and 0.01 in the" in said
