"""The workload as a script for Lightning, which does not import Regrow."""

import os
from pathlib import Path

import lightning
import protected_workload
import torch
import workload
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = workload.make_model()

    def training_step(self, batch):
        return mse_loss(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        workload.note_step(self.global_rank, self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


saver = ModelCheckpoint("out", every_n_train_steps=workload.CHECKPOINT_EVERY)
trainer = lightning.Trainer(
    max_steps=workload.STEPS,
    strategy="ddp",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    callbacks=[saver] if protected_workload.SAVES else [],
    enable_checkpointing=protected_workload.SAVES,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
model = Regression()
loader = DataLoader(
    workload.make_data(), workload.BATCH_PER_WORKER, shuffle=True, **protected_workload.LOADING
)
protected_workload.end_set_up()
newest = max(Path("out").glob("*.ckpt"), key=os.path.getmtime, default=None)
trainer.fit(model, loader, ckpt_path=newest)
