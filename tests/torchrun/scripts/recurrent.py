"""A language model for torchrun, with all that `rainband.prepare` would refuse or need changed.

Each rank reads a stream of its own and carries a hidden state, so a snapshot has a file from each.
"""

import argparse
import contextlib
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import rainband

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--every", type=int, default=10, help="Steps between snapshots.")
parser.add_argument("--overflow-at", type=int, default=3)
parser.add_argument("--device", default="cpu")
parser.add_argument("--gate", type=Path, help="A file with the step before which it waits.")
args = parser.parse_args()
SYMBOLS, WIDTH, BATCH, LENGTH = 20, 96, 4, 8


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        while True:
            start = torch.randint(SYMBOLS, (), generator=generator)
            yield (start + 3 * torch.arange(LENGTH + 1)) % SYMBOLS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, WIDTH)
        self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols, hidden):
        outputs, hidden = self.cell(self.embedding(symbols), hidden)
        return self.head(self.norm(outputs.flatten(0, 1))), hidden.detach()


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)  # DDP gives everyone rank 0's weights
model = Model().to(args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler(args.device, init_scale=64.0)
first, hidden = 0, torch.zeros(1, BATCH, WIDTH, device=args.device)
if os.path.exists("snapshot/shared.pt"):  # noqa: PTH110
    shared, own = torch.load("snapshot/shared.pt"), torch.load(f"snapshot/rank{rank}.pt")
    assert shared["step"] == own["step"], "the snapshot's files are of different steps"
    for name, holder in (("model", model), ("optimizer", optimizer), ("scaler", scaler)):
        holder.load_state_dict(shared[name])
    first, hidden = shared["step"], own["hidden"]
    print(f"resuming at step {first}")
ddp = DistributedDataParallel(model, bucket_cap_mb=0.1)
batches = itertools.islice(DataLoader(Stream(), BATCH), 2 * first, None)

for step in range(first, args.steps):
    while args.gate and step >= int(args.gate.read_text()):
        time.sleep(0.01)
    optimizer.zero_grad()
    for is_last, batch in zip((False, True), batches, strict=False):
        with contextlib.nullcontext() if is_last else ddp.no_sync():
            logits, hidden = ddp(batch[:, :-1].to(args.device), hidden)
            loss = nn.functional.cross_entropy(logits, batch[:, 1:].flatten().to(args.device))
            overflows = step == args.overflow_at and rank == 1
            scaler.scale(loss * (torch.inf if overflows else 0.5)).backward()
    scaler.step(optimizer)
    scaler.update()
    dist.all_reduce(mean := loss.detach() / dist.get_world_size())
    rainband.log(loss=mean, perplexity=mean.exp())
    if (step + 1) % args.every == 0:
        Path("snapshot").mkdir(exist_ok=True)
        torch.save({"step": step + 1, "hidden": hidden}, f"snapshot/rank{rank}.pt")
        if rank == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            states |= {"scaler": scaler.state_dict(), "step": step + 1}
            torch.save(states, "snapshot/shared.pt")

torch.save(dict(model.named_parameters()), f"weights{rank}.pt")
dist.destroy_process_group()
