"""Meshes that Regrow must refuse, and ranks that begin unlike. Each check runs on every rank."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import regrow
import sharded
from regrow.core.common.errors import BadInput


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def grid():
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))


def only_tensor_parallel():
    plan = {"0": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}
    return parallelize_module(two_layers(), grid()["tp"], plan), {}


def with_no_group():
    return fully_shard(only_tensor_parallel()[0], mesh=grid()["dp"]), {}


def pipelined():
    mesh = grid()["dp"]
    return fully_shard(two_layers(), mesh=mesh), {"group": mesh.get_group()}


def root_left_out():
    fully_shard((model := two_layers())[0])
    return model, {}


def experts():
    fully_shard((model := two_layers())[0], mesh=grid()["dp"])
    return fully_shard(model), {}


def still_meta():
    return fully_shard(two_layers().to("meta")), {}


class Late:
    def __init__(self, model):
        self.model, self.saved = model, {}

    def state_dict(self):
        return self.saved

    def load_state_dict(self, saved):
        self.saved = {"weight": self.model[0].weight.detach().clone()}


REFUSED = {
    "fully_shard was not called": only_tensor_parallel,
    "run.data has no `group`": with_no_group,
    "pipeline parallelism": pipelined,
    "`1.weight` is outside every fully_shard": root_left_out,
    "expert parallelism": experts,
    "meta device": still_meta,
    "holds the whole model": lambda: (two_layers(), {"group": grid()["dp"].get_group()}),
    "reduce is 'exact'": lambda: (fully_shard(two_layers()), {"reduce": "exact"}),
    "was not there when the loop began": lambda: (fully_shard(two_layers()), {"late": True}),
}


@regrow.resilient
def try_each(run):
    for words, build in REFUSED.items():
        model, given = build()
        data = run.data(torch.ones(4, 4), global_batch=4, micro_batch=2, group=given.get("group"))
        optimizer = torch.optim.SGD(model.parameters())
        more = {"reduce": given.get("reduce", "auto")}
        more["state"] = {"late": Late(model)} if "late" in given else {}
        with pytest.raises(BadInput, match=words):
            run.steps(1, data=data, model=model, optimizer=optimizer, **more)


@regrow.resilient
def begin_unlike(run):
    torch.manual_seed(run.rank)
    model = sharded.Net(6)
    group = sharded.shard(model, "tp", run)
    optimizer = torch.optim.SGD(model.parameters())
    data = run.data(torch.ones(4, 8), global_batch=4, micro_batch=2, group=group)
    run.steps(1, data=data, model=model, optimizer=optimizer)
    wholes = [one.full_tensor() for one in model.parameters() if isinstance(one, DTensor)]
    own = torch.cat([one.flatten() for one in wholes])
    torch.distributed.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)
