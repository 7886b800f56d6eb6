"""A loop in the manner of nanoGPT: no dataset, accumulation, evaluation and a best checkpoint."""

import math
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

import regrow
from step_notes import note_step

max_iters, out_dir = int(sys.argv[1]), sys.argv[2]
batch_size, block_size, vocab_size, width = 4, 16, 32, 32
gradient_accumulation_steps = 4
eval_interval, eval_iters, warmup_iters = 5, 3, 4

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
master_process = rank == 0
gradient_accumulation_steps //= world_size
text = torch.arange(4000) ** 2 % 97 % vocab_size
splits = {"train": text[:3600], "val": text[3600:]}
torch.manual_seed(1337 + rank)


def get_batch(split):
    data = splits[split]
    starts = torch.randint(len(data) - block_size, (batch_size,))
    x = torch.stack([data[i : i + block_size] for i in starts])
    y = torch.stack([data[i + 1 : i + 1 + block_size] for i in starts])
    return x, y


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.places = nn.Embedding(block_size, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 64, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, x, y):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        hidden = self.block(self.tokens(x) + self.places.weight, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), y.flatten())


raw_model = GPT()
optimizer = torch.optim.AdamW(raw_model.parameters(), weight_decay=0.1)
model = DDP(raw_model)


@torch.no_grad()
def estimate_loss():
    raw_model.eval()
    loss = sum(raw_model(*get_batch("val")).item() for _ in range(eval_iters)) / eval_iters
    raw_model.train()
    return loss


def get_lr(it):
    if it < warmup_iters:
        return 1e-2 * (it + 1) / warmup_iters
    return 1e-3 + 4.5e-3 * (1 + math.cos(math.pi * it / max_iters))


best_val_loss, running_loss, val_losses = 1e9, 0.0, []
X, Y = get_batch("train")
guard = regrow.protect(model=model, optimizer=optimizer)
for iter_num in guard.loop(range(max_iters)):
    note_step(out_dir, iter_num + 1)
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)
    if iter_num % eval_interval == 0 and master_process:
        val_losses.append(estimate_loss())
        if val_losses[-1] < best_val_loss:
            best_val_loss = val_losses[-1]
            checkpoint = {"model": raw_model.state_dict(), "iter_num": iter_num}
            torch.save(checkpoint, f"{out_dir}/best.pt")
    for micro_step in range(gradient_accumulation_steps):
        model.require_backward_grad_sync = micro_step == gradient_accumulation_steps - 1
        loss = model(X, Y) / gradient_accumulation_steps
        X, Y = get_batch("train")
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    running_loss = 0.9 * running_loss + 0.1 * loss.item()

if master_process:
    best = torch.load(f"{out_dir}/best.pt")
    result = {"model": raw_model.state_dict(), "best": best, "val_losses": val_losses}
    torch.save(result | {"running_loss": running_loss}, f"{out_dir}/result.pt")
dist.destroy_process_group()
