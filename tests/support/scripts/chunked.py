"""Saves a sharded model, so that each rank writes a file with its chunk of every tensor."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard


def save_in_chunks(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dcp.save({"model": fully_shard(torch.nn.Linear(3, 5)).state_dict()}, checkpoint_id=folder)
    dist.destroy_process_group()
