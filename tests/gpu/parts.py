"""Every row of the check. The parts that tell most come first."""

from functools import partial

from gpu.rows import benchmark, compiling, device, nccl_faults, plain_nccl, recipe, recovery
from gpu.table import Part, Row
from harness import fault

DDP = partial(recovery.survives, ddp=True)
FSDP = partial(recovery.shards_survive, layout="fsdp", nodes=2, tier="memory")
HSDP = partial(recovery.shards_survive, layout="hsdp", nodes=4, tier="in-process")
STREAM = partial(recovery.survives, faults=[fault(1, 4, "reduced")], shards=[30, 11, 25])
LONG = {"seconds": 400, "or_gloo": True}

NCCL = [
    *(Row(f"plain torch, {n} ranks", plain_nccl.probe, nccl=n, probe=True) for n in (2, 3, 4)),
    Row("NCCL abort, one rank", recovery.aborts_alone, nccl=1),
    Row("NCCL group, exact", recovery.survives, nccl=2),
    Row("NCCL group, DDP", DDP, nccl=2),
    Row("NCCL group, FSDP2", FSDP, nccl=2),
    Row("NCCL group, a hang", recovery.hang, nccl=2),
    Row("NCCL group, a broken context", recovery.broken_context, nccl=2),
    Row("NCCL group, HSDP", HSDP, nccl=4),
]
ONLY_NCCL = {"nccl": 3, "gpu_only": True}
NCCL_FAULTS = [
    Row("a late interrupt", partial(nccl_faults.late_interrupt, layout="ddp"), nccl=3),
    Row("a hung GPU", partial(nccl_faults.hung_gpu, point="backward"), **ONLY_NCCL),
    Row(
        "a kill as NCCL starts", partial(nccl_faults.second_fault, point="nccl-start"), **ONLY_NCCL
    ),
    Row(
        "a kill in the first all-to-all",
        partial(nccl_faults.second_fault, point="backward"),
        nccl=3,
    ),
    Row("a deadlock, and the links' probes", nccl_faults.deadlock, **ONLY_NCCL),
    Row("regrow check", nccl_faults.admission, gpu_only=True),
]
RECIPE = [Row("SmolLM2 under regrow run", recipe.heals_and_resizes, nccl=2, spares=1, **LONG)]
CUDA = [
    Row("exact mode and CUDA RNG", recovery.survives),
    Row("DDP", DDP),
    Row("FSDP2", FSDP),
    Row("snapshots", recovery.snapshots),
    Row("a broken context", recovery.broken_context),
    Row("a warm spare", recovery.warm_spare),
    Row("bf16 autocast", partial(recovery.survives, bf16=True)),
    Row("fp16 and GradScaler", partial(recovery.survives, amp=True)),
    Row("pinned loaders", partial(recovery.survives, num_workers=2, evaluate=True)),
    Row("a stream", STREAM),
    Row("HSDP", HSDP),
    Row("a device per local rank", device.per_local_rank),
    Row("pinned buffers and a side stream", device.side_stream, gpu_only=True),
    Row("NVML", device.readings, gpu_only=True),
]
LLAMA = [Row("Llama, plain", partial(benchmark.llama, layout="plain"), nccl=2, **LONG)]
LLAMA_FSDP = [Row("Llama, FSDP2", partial(benchmark.llama, layout="fsdp"), nccl=2, **LONG)]
COMPILE = [
    Row("torch.compile", partial(compiling.compiles_once, wrapper="plain"), seconds=190),
    Row("torch.compile, DDP", partial(compiling.compiles_once, wrapper="ddp"), seconds=190),
    Row("torch.compile, FSDP2", partial(compiling.compiles_once, wrapper="fsdp"), seconds=190),
]

PARTS = [
    Part("nccl", NCCL),
    Part("nccl-faults", NCCL_FAULTS),
    Part("recipe", RECIPE),
    Part("cuda", CUDA, at_once=3),
    Part("llama", LLAMA),
    Part("llama-fsdp", LLAMA_FSDP),
    Part("compile", COMPILE, at_once=3),
]
