"""A script with its own loop and checkpoint, whose result is the same at every size.

Arguments: how it hears that it must save (`regrow`, `hyperpod` or `sigterm`), and the seconds that
a save takes.
"""

import json
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SAMPLES = 12


def fold(value, step, share=slice(None), add_up=lambda total: None):
    total = (torch.arange(SAMPLES)[share] * step).sum()
    add_up(total)
    return (value * 31 + int(total)) % 1_000_003


def on_any_rank(flag):
    dist.all_reduce(votes := torch.tensor(int(bool(flag))))
    return bool(votes)


def listener(way):
    if way == "hyperpod":
        from hyperpod_elastic_agent.elastic_event_handler import elastic_event_detected
    elif way == "regrow":
        from regrow import elastic_event_detected
    else:
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        return lambda: on_any_rank(signals)
    return elastic_event_detected


def main(way, save_seconds):
    must_save = listener(way)
    dist.init_process_group("gloo")
    rank, ranks, saved = dist.get_rank(), dist.get_world_size(), Path("saved.json")
    step, value = json.loads(saved.read_text()) if saved.exists() else (0, 0)
    while not must_save():
        step += 1
        value = fold(value, step, slice(rank, None, ranks), dist.all_reduce)
        if rank == 0:
            with Path("steps.jsonl").open("a") as file:
                file.write(json.dumps({"step": step, "ranks": ranks}) + "\n")
        time.sleep(0.02)
    if rank == 0:
        time.sleep(float(save_seconds))
        saved.write_text(json.dumps([step, value]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
