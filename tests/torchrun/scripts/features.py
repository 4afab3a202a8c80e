"""Trains with each feature that the arguments name, and saves the weights under its name."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def network(*middle):
    torch.manual_seed(0)
    layers = (layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.Tanh()))
    return nn.Sequential(*layers, *middle, nn.Linear(32, 1))


def in_buckets(model, **options):
    """They are all of one size, so that nothing but their order tells them apart."""
    return DistributedDataParallel(model, bucket_cap_mb=0.003, **options)


def train(model, optimizer=None, steps=6, **loading):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data = torch.randn(8 * steps, 32, generator=torch.Generator().manual_seed(rank))
    for batch in DataLoader(data, 8, **loading):
        optimizer.zero_grad()
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
    return model


def plain():
    return train(in_buckets(network()))


def loader_processes():
    return train(in_buckets(network()), num_workers=2, persistent_workers=True)


def shared_statistics():
    """As SyncBatchNorm, which needs a GPU: collectives in both passes, among DDP's own."""
    from torch.distributed.nn.functional import all_reduce

    class Centre(nn.Module):
        def forward(self, values):
            return values - all_reduce(values.mean(0)) / size

    assert dist.group.WORLD._get_backend_name()  # which SyncBatchNorm asks for
    return train(in_buckets(nn.Sequential(nn.Linear(32, 32), Centre(), network(Centre()))))


def unused_parameters():
    class Branches(nn.ModuleList):
        def forward(self, values):
            return self[rank % 2](values)

    torch.manual_seed(0)
    branches = Branches(nn.Linear(32, 32) for _ in range(3))
    return train(in_buckets(network(branches), find_unused_parameters=True))


def uneven_inputs():
    with (model := in_buckets(network())).join():
        return train(model, steps=3 + 2 * rank)


def fp16_hook():
    (model := in_buckets(network())).register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def power_sgd():
    def waiting(state, bucket):
        (future := powerSGD_hook.powerSGD_hook(state, bucket)).wait()
        return future

    # Under gloo itself, this hook's collectives get out of order unless it waits.
    hook = waiting if dist.group.WORLD.name() == "gloo" else powerSGD_hook.powerSGD_hook
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    (model := in_buckets(network())).register_comm_hook(state, hook)
    return train(model)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = in_buckets(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
    train(model, optimizer)
    optimizer.consolidate_state_dict()
    return model


def compiled():
    return train(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def _sharded():
    from torch.distributed.fsdp import fully_shard

    for module in (*(model := network())[:-1:2], model):
        fully_shard(module)
    return model


def fsdp2():
    return train(_sharded())


def distributed_checkpoint():
    import torch.distributed.checkpoint as dcp

    model = _sharded()
    dcp.save(train(model).state_dict(), checkpoint_id="sharded")
    return model


for name in sys.argv[1:]:
    weights = list(globals()[name]().parameters())
    weights = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in weights]
    torch.save([w.detach() for w in weights], f"{name}{rank}.pt")
    print(name, "is done", flush=True)
dist.destroy_process_group()
