"""The workload as a script for the Hugging Face Trainer, which does not import Regrow."""

from pathlib import Path

import protected_workload
import torch
import workload
from torch.nn.functional import mse_loss
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = workload.make_model()

    def forward(self, x, labels):
        return {"loss": mse_loss(self.net(x), labels)}


class NoteSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        workload.note_step(args.process_index, state.global_step)


arguments = TrainingArguments(
    output_dir="out",
    max_steps=workload.STEPS,
    per_device_train_batch_size=workload.BATCH_PER_WORKER,
    save_strategy="steps" if protected_workload.SAVES else "no",
    save_steps=workload.CHECKPOINT_EVERY,
    save_total_limit=2,
    disable_tqdm=True,
    use_cpu=True,
    dataloader_num_workers=protected_workload.LOADER_PROCESSES,
    dataloader_persistent_workers=protected_workload.LOADER_PROCESSES > 0,
    ddp_find_unused_parameters=False,
)
samples = [{"x": x, "labels": y} for x, y in workload.make_data()]
trainer = Trainer(Regression(), arguments, train_dataset=samples, callbacks=[NoteSteps()])
protected_workload.end_set_up()
trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))
