"""A small GPT that predicts the next byte of a text. `regrow demo` runs it."""

import argparse
import hashlib
import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import regrow

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
DROPOUT = 0.05
WARM_UP_STEPS = 20


class Windows:
    """A dataset of windows of `CONTEXT` bytes, each with the bytes that come one later."""

    def __init__(self, path: Path | None) -> None:
        self._bytes = np.memmap(path, np.uint8, "r") if path else _pythons_own_text()

    def __len__(self) -> int:
        return (len(self._bytes) - 1) // CONTEXT

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = index * CONTEXT
        window = torch.from_numpy(np.array(self._bytes[start : start + CONTEXT + 1], np.int64))
        return window[:-1], window[1:]


def _pythons_own_text() -> np.ndarray:
    documentation = "".join(text for _, text in sorted(topics.items())).encode()
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    return np.frombuffer(documentation + b"".join(map(Path.read_bytes, modules)), np.uint8)


class Block(nn.Module):
    """One transformer layer."""

    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.after_attention = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(DROPOUT))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.before_attention(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], is_causal=True
        )
        x = x + self.after_attention(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.feed_forward(x)
        return result


class ByteGPT(nn.Module):
    """A decoder-only transformer over bytes, with tied embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(self.embedding(text) + self.positions)
        return functional.linear(hidden, self.embedding.weight)


@regrow.resilient
def train(run: regrow.Run, text: Windows, steps: int) -> None:
    """Train the model, and write its weights and their digest."""

    def rate(step: int) -> float:
        return min((step + 1) / WARM_UP_STEPS, 0.55 + 0.45 * math.cos(math.pi * step / steps))

    torch.manual_seed(0)
    model = ByteGPT().to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    data = run.data(text, global_batch=32, micro_batch=8)
    state = {"schedule": schedule}
    for step in run.steps(steps, data=data, model=model, optimizer=optimizer, state=state):
        optimizer.zero_grad()
        for inputs, targets in step.micro_batches():
            step.backward(functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    if run.rank == 0:
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        (run.output_dir / "weights.sha256").write_text(hashlib.sha256(weights).hexdigest())
        torch.save(model.state_dict(), run.output_dir / "model.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    train(Windows(arguments.data), arguments.steps)
