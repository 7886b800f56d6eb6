"""An image classifier in Lightning, with no resume code. It can kill its own worker or node.

Each argument is the JSON of one training's options.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

if os.environ.get("OLD_NAME"):
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

DEFAULTS = {
    "faults": [],
    "waits": [],  # at each of these steps, until the file `go-STEP` is there
    "manual": False,
    "plain": False,  # nothing that depends on the number of ranks
    "samples": 160,
    "loader": {},
    "patience": 99,
    "ckpt_path": None,
    "extra": None,
    "trainer": {},
}
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
RANK = int(os.environ.get("RANK", 0))
options = SimpleNamespace()
tally = {"losses": 0.0}  # only the checkpoint hooks know of it


class Settings:
    smoothing = 0.1


def reach(place, step):
    for number, fault in enumerate(options.faults):
        fired = options.out / f"fired-{number}"
        is_due = (fault["rank"], fault["at"]) == (RANK, place) and step >= fault.get("step", 0)
        if is_due and not fired.exists():
            fired.touch()
            if fault["do"] == "kill-node":
                os.killpg(0, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL if fault["do"] == "kill" else signal.SIGTERM)


def note(kind, **values):
    with (options.out / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"rank": RANK, "attempt": ATTEMPT, **values}) + "\n")


class Images(Dataset):
    def __init__(self, count, seed, noise):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(4, (count,), generator=generator)
        self.images = torch.randn(count, 1, 8, 8, generator=generator)
        self.images[torch.arange(count), 0, 2 * self.labels] += 0.7
        self.noise = noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.noise:
            image = image.flip(2) if random.random() < 0.5 else image
            image = image * np.random.uniform(0.9, 1.1) + self.noise * torch.randn_like(image)
        return image, self.labels[index], index


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.epochs = 0

    def setup(self, stage):
        self.training = Images(options.samples, 1, 0 if options.plain else 0.1)
        self.validation = Images(32, 2, 0)

    def train_dataloader(self):
        return DataLoader(self.training, batch_size=8, shuffle=True, **options.loader)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=8, **options.loader)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        noisy = [] if options.plain else [nn.BatchNorm2d(4), nn.Dropout(0.2)]
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), *noisy, nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(144, 4)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=4)
        self.losses = []
        self.validations = 0
        self.hparams.smoothing = 0.01

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            reach("fetch", self.global_step)
            batch[0] += 0 if options.plain else 0.01 * torch.randn_like(batch[0])
        return batch

    def training_step(self, batch, batch_idx):
        images, labels, indices = batch
        step, rate = self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]
        while step in options.waits and not (options.out / f"go-{step}").exists():
            time.sleep(0.01)
        note("batches", step=step, epoch=self.current_epoch, seen=indices.tolist(), lr=rate)
        logits = self.head(self.body(images))
        reach("forward", step)
        smoothing = self.hparams.smoothing + Settings.smoothing
        loss = nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        self.accuracy(logits, labels)
        self.auroc.update(logits.detach(), labels)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log_dict(
            {"accuracy": self.accuracy, "auroc": self.auroc}, on_step=False, on_epoch=True
        )
        self.losses.append(loss.detach())
        tally["losses"] += loss.item()
        return loss

    def on_train_epoch_start(self):
        self.trainer.datamodule.training.noise *= 1.5
        self.trainer.datamodule.epochs += 1
        self.hparams.smoothing += 0.002
        Settings.smoothing *= 0.9
        reach("epoch_start", self.global_step)

    def on_after_backward(self):
        reach("backward", self.global_step)

    def on_train_batch_end(self, *_):
        reach("batch_end", self.global_step)

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).median())
        self.losses.clear()
        reach("epoch_end", self.global_step)

    def validation_step(self, batch, batch_idx):
        reach("validation", self.global_step)
        loss = nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    def on_validation_epoch_end(self):
        self.validations += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["tally"] = dict(tally)

    def on_load_checkpoint(self, checkpoint):
        tally.update(checkpoint["tally"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        schedulers = torch.optim.lr_scheduler
        steps = self.trainer.estimated_stepping_batches if options.plain else 100
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        schedules = [
            {"scheduler": schedulers.CosineAnnealingLR(optimizer, steps), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]
        return [optimizer], schedules[:1] if options.extra else schedules


class TwoOptimizers(Classifier):
    """The head is updated in every batch, and the body in every second, from both gradients."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        head, body = self.optimizers()
        self.manual_backward(super().training_step(batch, batch_idx))
        head.step()
        head.zero_grad()
        reach("between_updates", self.global_step)
        if batch_idx % 2:
            body.step()
            body.zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        head = torch.optim.Adam(self.head.parameters(), lr=0.01)
        body = torch.optim.SGD(self.body.parameters(), lr=0.05, momentum=0.9)
        return [head, body], [torch.optim.lr_scheduler.ExponentialLR(body, 0.95)]


class History(pl.Callback):
    """It has no `state_dict`."""

    def __init__(self):
        self.rows, self.epochs, self.average = [], 0, None

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_end(self, trainer, module, *_):
        weights = {name: one.float() for name, one in module.state_dict().items()}
        old = self.average or weights
        self.average = {name: 0.9 * old[name] + 0.1 * one for name, one in weights.items()}

    def on_validation_end(self, trainer, module):
        metrics = {name: float(one) for name, one in trainer.callback_metrics.items()}
        self.rows.append([trainer.global_step, metrics])

    def on_exception(self, trainer, module, exception):
        note("exceptions", error=repr(exception))


class Countdown(pl.Callback):
    """Its state is where only its `state_dict` finds it."""

    left = 1000

    def on_before_optimizer_step(self, trainer, module, optimizer):
        type(self).left -= 1
        reach("update", trainer.global_step)

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        type(self).left = state["left"]


def train():
    pl.seed_everything(7, workers=True)
    tally["losses"], Countdown.left = 0.0, 1000
    model, data, history = (TwoOptimizers if options.manual else Classifier)(), Data(), History()
    saver = pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    stopper = pl.callbacks.EarlyStopping("val_loss", min_delta=0.5, patience=options.patience)
    extra = [getattr(pl.callbacks, options.extra[0])(*options.extra[1:])] if options.extra else []
    trainer = pl.Trainer(
        **{"max_epochs": 3, "devices": 2, "log_every_n_steps": 2} | options.trainer,
        default_root_dir=options.out,
        logger=pl.loggers.CSVLogger(options.out),
        callbacks=[history, Countdown(), saver, stopper, *extra],
    )
    trainer.fit(model, datamodule=data, ckpt_path=options.ckpt_path)
    reach("after_fit", trainer.global_step)
    facts = {
        "counters": [trainer.global_step, trainer.current_epoch, model.validations, data.epochs],
        "callbacks": [history.rows, history.epochs, Countdown.left, stopper.wait_count],
        "metrics": {name: float(one) for name, one in trainer.callback_metrics.items()},
        "best": [Path(saver.best_model_path).name, float(saver.best_model_score)],
        "tally": tally["losses"],
    }
    tensors = {"weights": model.state_dict(), "average": history.average}
    torch.save({"facts": facts, "tensors": tensors}, options.out / f"result-{RANK}.pt")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        vars(options).update(DEFAULTS | json.loads(argument))
        options.out = Path(options.out)
        options.out.mkdir(exist_ok=True)
        train()
