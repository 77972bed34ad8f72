"""What each rank of test_distributed.py runs."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .helpers import compiled, counting

WIDE = 1 << 14  # so that Dynamo splits the graph at the edges of several of DDP's buckets


class Stack(nn.Sequential):
    """Dynamo passes over a frame of torch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Block(Stack):
    def __init__(self):
        super().__init__(nn.Linear(16, WIDE), nn.GELU(), nn.Linear(WIDE, 16))


def ddp(model, mesh, wrap):
    return wrap(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp(model, mesh, wrap):
    for block in model:
        block.forward = wrap(block.forward)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor(model, mesh, wrap):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return wrap(model)


def functional(model, mesh, wrap):
    def function(x):
        group = dist.group.WORLD
        gathered = collectives.all_gather_tensor(x.sin(), 0, group)
        total = collectives.all_reduce(x * 2, "sum", group)
        return model(gathered + total.mean(0) + collectives.all_to_all_single(x + 1, None, None, group).sum(0))

    return wrap(function)


def train(parallel, mesh, wrap):
    torch.manual_seed(0)
    model = Stack(Block(), Block()).to(mesh.device_type)
    function = parallel(model, mesh, wrap)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.0002, foreach=False), []
    torch.manual_seed(1 if parallel is tensor else 1 + dist.get_rank())
    for x in torch.randn(20, 8, 16, device=mesh.device_type):
        loss = (function(x) - x[0].cos()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(x).sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return losses, [event.name for event in events if event.name.startswith("_c10d_functional::")]


def main(device, folder):
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    mesh, found = init_device_mesh(device, (dist.get_world_size(),)), {}
    for parallel in (ddp, fsdp, tensor, functional):
        torch.compiler.reset()
        with counting() as counts:
            losses, called = train(parallel, mesh, compiled)
        eager, _ = train(parallel, mesh, lambda each: each)
        found[parallel.__name__] = {
            "compiled": losses,
            "eager": eager,
            "counts": {"cache_hits": 0, **counts},
            "collectives": called,
        }
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
