"""A tiny job for the Trainer or Lightning: `tiny_frameworks.py FRAMEWORK STEPS OUT`.

Two fixtures are its checkpoints after 5 steps, which is inside the second epoch.
"""

import sys
from pathlib import Path

import torch
from torch import nn

framework, steps, out = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
torch.manual_seed(0)
points = torch.randn(12, 2)
net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 1))
losses = []


def loss_of(x):
    loss = nn.functional.mse_loss(net(x), x.sum(1, keepdim=True))
    losses.append(loss.item())
    return loss


def with_the_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return {"loss": loss_of(x)}

    options = {"lr_scheduler_type": "constant", "learning_rate": 0.05, "save_strategy": "no"}
    arguments = TrainingArguments(
        str(out), max_steps=steps, per_device_train_batch_size=4, use_cpu=True, **options
    )
    Trainer(Model(), arguments, train_dataset=[{"x": x} for x in points]).train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, x):
            return loss_of(x)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    trainer = lightning.Trainer(max_steps=steps, logger=False, enable_checkpointing=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(points, 4, shuffle=True))


{"trainer": with_the_trainer, "lightning": with_lightning}[framework]()
out.mkdir(exist_ok=True)
torch.save({"net": net.state_dict(), "losses": losses}, out / "result.pt")
