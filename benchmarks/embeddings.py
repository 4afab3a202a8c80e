"""The time of a synchronous step with a sparse table of 1M and of 10M rows, beside DDP on gloo.

Both have 2 workers of one thread and plain SGD. The exit status is 1 if the larger table costs
Rainband 1.3 times the smaller, or more.

    python benchmarks/embeddings.py [--repeats 5]
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial

import sparse_model
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rainband
from rainband.node.machine import ask_for_huge_pages

SIZES = 1_000_000, 10_000_000
STEPS, WARMUP, MOST = 250, 50, 1.3


def ours(client: rainband.Client, rows: int) -> float:
    spec = rainband.RunSpec(
        model=sparse_model.__file__,
        params={"rows": rows},
        workers=2,
        min_workers=2,
        threads=1,
        batch_size=sparse_model.BATCH_SIZE,
        max_steps=STEPS,
        solver={"type": "sgd", "lr": sparse_model.RATE},
    )
    run = client.submit(spec)
    run.wait()
    seconds = [point.values["seconds"] for point in run.metrics()]
    return (seconds[STEPS - 1] - seconds[WARMUP - 1]) / (STEPS - WARMUP)


def ddp(rows: int) -> float:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(2) as pool:
        return pool.starmap(_ddp_rank, [(rank, rows, folder) for rank in range(2)], chunksize=1)[0]


def _ddp_rank(rank: int, rows: int, folder: str) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = DistributedDataParallel(sparse_model.build_model({"rows": rows}))
    optimizer = torch.optim.SGD(model.parameters(), lr=sparse_model.RATE)
    data, moments = sparse_model.train_data({"rows": rows}), []
    for chosen in torch.randperm(len(data)).split(sparse_model.BATCH_SIZE)[:STEPS]:
        ids, labels = data[chosen]
        torch.nn.functional.cross_entropy(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        moments.append(time.perf_counter())
    # The pool kills us, since gloo's own shutdown sometimes hangs.
    return (moments[-1] - moments[WARMUP - 1]) / (STEPS - WARMUP)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    times = defaultdict(list)
    with rainband.LocalCluster(workers=2, gpus_per_worker=0) as cluster, cluster.client() as client:
        for rows in SIZES * parser.parse_args().repeats:
            for name, measure in (("Rainband", partial(ours, client)), ("DDP", ddp)):
                times[name, rows].append(seconds := measure(rows))
                print(f"{name}, {rows:,} rows: {seconds * 1e3:.1f} ms", file=sys.stderr)
    print("| ms a step | 1M rows | 10M rows | ratio |\n" + "| --- " * 4 + "|")
    ratios = {}
    for name in ("Rainband", "DDP"):
        small, large = (statistics.median(times[name, rows]) * 1e3 for rows in SIZES)
        ratios[name] = large / small
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f} |")
    return 0 if ratios["Rainband"] < MOST else 1


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ask_for_huge_pages()  # for DDP too
    sys.exit(main())
