"""A Llama in bf16: 1.1B parameters on a GPU, and a tiny one on a CPU."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

# By their modules, which a launcher that preloads can then import ahead.
from transformers.models.llama.configuration_llama import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRotaryEmbedding

BATCH_PER_WORKER = 4
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_KEYS += ("num_attention_heads", "num_key_value_heads", "max_position_embeddings")
_SHAPES = {"cuda": (32000, 2048, 5632, 22, 32, 4, 1024), "cpu": (256, 64, 176, 2, 4, 2, 32)}


def _config(device: torch.device) -> LlamaConfig:
    return LlamaConfig(**dict(zip(_KEYS, _SHAPES[device.type], strict=True)), use_cache=False)


def make_model(device: torch.device, *, sharded: bool, resuming: bool) -> nn.Module:
    with torch.device("meta"):
        model = LlamaForCausalLM(_config(device)).to(torch.bfloat16)
    if sharded:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    model.model.rotary_emb = LlamaRotaryEmbedding(model.config).to(device)  # no state holds it
    torch.manual_seed(dist.get_rank())
    for parameter in () if resuming else model.parameters():
        own = parameter.detach()
        own = own.to_local() if isinstance(own, DTensor) else own
        own.normal_(*((0, 0.02) if parameter.ndim > 1 else (1, 0)))
    return model.train()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def make_data(device: torch.device) -> torch.Tensor:
    config, generator = _config(device), torch.Generator().manual_seed(1)
    shape = (1024, config.max_position_embeddings + 1)
    return torch.randint(config.vocab_size, shape, generator=generator)


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def note_step(step: int, model: nn.Module, device: torch.device) -> None:
    """Once the device has finished it, with the peak of memory since this process's last step."""
    torch.get_device_module(device).synchronize(device)
    facts = {
        "time": time.monotonic(),
        "step": step,
        "peak": _take_peak(device),
        "backend": "nccl" if "nccl" in dist.get_backend_config() else "gloo",
        "parameters": sum(one.numel() for one in model.parameters()),
    }
    with Path(os.environ["BENCH_STEPS_FILE"]).with_name("peaks.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")
    workload.note_step(dist.get_rank(), step)


def _take_peak(device: torch.device) -> int:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024
