"""A small regression with Lightning. It has no code for resuming.

torchrun --nproc-per-node 2 lightning_trainer.py
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, heights = batch
        return nn.functional.mse_loss(self.net(points), heights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("outputs/lightning_trainer"))
    options = parser.parse_args()

    lightning.seed_everything(0)
    points = torch.rand(1024, 4) * 2 - 1
    dataset = TensorDataset(points, torch.sin(3 * points).sum(1, keepdim=True))
    model = Regression()
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        strategy="ddp",
        devices=2,
        default_root_dir=options.output,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(dataset, batch_size=16, shuffle=True))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), options.output / "final.pt")


if __name__ == "__main__":
    main()
