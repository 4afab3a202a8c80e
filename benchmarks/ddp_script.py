"""The peers' DDP loop as a script for torchrun, which takes `params` as JSON, and the steps."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import peers
import torch
import torch.distributed as dist

params, steps = json.loads(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
job = peers.Job("ddp", params, steps, warmup=0, local_workers=dist.get_world_size())
take_step, finished = peers.make_step(job, *peers.prepare(params)), []
for batch in islice(peers.batches(job, dist.get_rank()), steps):
    take_step(batch)
    if params.get("gpu") and len(finished) + 1 in params.get("marks", ()):
        torch.cuda.synchronize()
    finished.append(time.monotonic())
if "marks" in params:
    Path(params["scratch"], f"finished-{dist.get_rank()}.json").write_text(json.dumps(finished))
dist.destroy_process_group()
