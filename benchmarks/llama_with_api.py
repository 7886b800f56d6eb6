"""The Llama, written with Regrow's API. BENCH_LAYOUT is plain or fsdp."""

import os

import llama_workload
import workload

import regrow


@regrow.resilient
def train(run: regrow.Run) -> None:
    sharded, size = os.environ["BENCH_LAYOUT"] == "fsdp", llama_workload.BATCH_PER_WORKER
    model = llama_workload.make_model(run.device, sharded=sharded, resuming=run.resuming)
    optimizer = llama_workload.make_optimizer(model)
    dataset = llama_workload.make_data(run.device)
    data = run.data(dataset, global_batch=size * run.world_size, micro_batch=size)
    for step in run.steps(workload.STEPS, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for tokens in step.micro_batches():
            step.backward(llama_workload.loss_of(model, tokens))
        optimizer.step()
        llama_workload.note_step(step.number, model, run.device)


train()
