"""An Accelerate loop, with accumulation, a prepared scheduler and evaluation after each epoch."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import regrow
from step_notes import note_step


def main(epochs, out):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    set_seed(0)
    inputs = torch.randn(170, 8)
    labels = (inputs[:, :3] * inputs[:, 3:6]).argmax(1)
    # An epoch has 19 batches on each rank, so its last step is short.
    train_loader = DataLoader(TensorDataset(inputs[:150], labels[:150]), 4, shuffle=True)
    eval_loader = DataLoader(TensorDataset(inputs[150:], labels[150:]), 4)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=epochs * 20 + 1)
    model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, scheduler
    )
    set_seed(1, device_specific=True)
    completed_steps, history = 0, []

    guard = regrow.protect(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in guard.loop(range(epochs)):
        model.train()
        total_loss = 0
        for x, y in guard.loop(train_loader):
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(x), y)
                total_loss += loss.detach()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    note_step(out, completed_steps + 1)
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                completed_steps += 1

        model.eval()
        correct = 0
        for x, y in eval_loader:
            with torch.no_grad():
                correct += accelerator.gather_for_metrics(model(x).argmax(1) == y).sum().item()
        history.append([total_loss.item(), correct, scheduler.get_last_lr()[0]])

    if accelerator.is_main_process:
        weights = accelerator.unwrap_model(model).state_dict()
        result = {"model": weights, "history": history, "steps": completed_steps}
        torch.save(result, f"{out}/result.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(int(sys.argv[1]) // 10, sys.argv[2])
