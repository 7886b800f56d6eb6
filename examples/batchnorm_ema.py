"""A BatchNorm classifier with a learning-rate schedule and an EMA of its weights.

python examples/batchnorm_ema.py
regrow run --nodes 2 --spares 1 examples/batchnorm_ema.py
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset, default_collate

import regrow

CLASSES = 4
SIDE = 12


class Stripes(Dataset[tuple[torch.Tensor, int]]):
    """Noisy pictures of stripes that run in one of four directions."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % CLASSES
        y, x = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        # Regrow seeds each sample, so random augmentation does not depend on who loads it.
        stripes = torch.sin((x, y, x + y, x - y)[label] + 6.28 * torch.rand(()))
        return (stripes + 2 * torch.randn(SIDE, SIDE))[None], label


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)),
    )


@regrow.resilient
def train(run: regrow.Run, epochs: int) -> None:
    torch.manual_seed(0)
    model = make_model().to(run.device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    dataset = Stripes()
    data = run.data(dataset, global_batch=64, micro_batch=16)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(data))
    state = {"ema": ema, "schedule": schedule}
    for step in run.steps(epochs=epochs, data=data, model=model, optimizer=optimizer, state=state):
        optimizer.zero_grad()
        for pictures, labels in step.micro_batches():
            step.backward(cross_entropy(model(pictures), labels))
        optimizer.step()
        schedule.step()
        ema.update_parameters(model)  # BatchNorm's statistics are the same on all ranks by now
    if run.rank == 0:
        pictures, labels = default_collate([dataset[index] for index in range(400)])
        with torch.no_grad():
            guesses = ema.eval()(pictures.to(run.device)).argmax(1).cpu()
        torch.save(ema.module.state_dict(), run.output_dir / "ema.pt")
        print(f"accuracy {(guesses == labels).float().mean():.1%}, in {run.output_dir}/ema.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=40)
    train(parser.parse_args().epochs)
