"""Mixed precision, evaluation and a best-model file.

python examples/mixed_precision.py
regrow run examples/mixed_precision.yaml
"""

import argparse
import math

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import regrow

EVALUATE_EVERY = 25

# Module-level objects are built once. Survivors keep them through a recovery.
points = torch.rand(4608, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
heights = torch.sin(3 * points[:, :1]) * points[:, 1:2] + points[:, 2:].square().sum(1, True)
training_set = TensorDataset(points[:4096], heights[:4096])


@torch.no_grad()
def keep_if_best(run: regrow.Run, model: nn.Module) -> None:
    model.eval()
    loss = mse_loss(model(points[4096:].to(run.device)), heights[4096:].to(run.device)).item()
    model.train()
    run.log(val_loss=loss)
    # `run.state` is restored after a recovery, with rank 0's values.
    if loss < run.state.get("best_loss", math.inf):
        run.state["best_loss"] = loss
        draft = run.output_dir / "best.tmp"
        torch.save({"model": model.state_dict(), "val_loss": loss}, draft)
        draft.replace(run.output_dir / "best.pt")  # a kill cannot leave half a file


@regrow.resilient
def train(run: regrow.Run, steps: int) -> None:
    torch.manual_seed(0)
    layers = [nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)]
    model = nn.Sequential(*layers).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scaler = torch.amp.GradScaler(run.device.type)
    data = run.data(training_set, global_batch=128, micro_batch=32)
    for step in run.steps(steps, data=data, model=model, optimizer=optimizer, scaler=scaler):
        optimizer.zero_grad()
        for x, y in step.micro_batches():
            with torch.autocast(run.device.type, dtype=torch.float16):
                loss = mse_loss(model(x), y)
            step.backward(loss)  # Regrow scales it
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        # The step counts only after this, so a fault here has it made again.
        if run.rank == 0 and (step.number % EVALUATE_EVERY == 0 or step.number == steps):
            keep_if_best(run, model)
    if run.rank == 0:
        print(f"best validation loss {run.state['best_loss']:.5f}, in {run.output_dir}/best.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    train(parser.parse_args().steps)
