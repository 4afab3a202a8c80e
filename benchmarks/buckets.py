"""`rainband.data.Files` on a real S3 server: with ten times the files, and against the disk.

It starts SeaweedFS on loopback, so `weed` must be on PATH. The exit status is 1 if ten times the
files take a tenth more memory or over ten times as long to start, or if a worker that reads from
the bucket, with an empty cache, is less than 95% as busy as one that reads from its disk.

    python benchmarks/buckets.py [--files 30] [--steps 200] [--repeats 1]
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import rainband
from rainband.data import Files

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.s3 import S3, s3_server
from tests.support.shards import keys_of, write_shards

KINDS = "tar", "parquet"
BATCH_SIZE, SAMPLE_WIDTH = 32, 4096
"""A sample is 16 kB."""
STEP_SECONDS = 0.04
MODEL = f"""
import time, torch, rainband

def build_model():
    return torch.nn.Linear({SAMPLE_WIDTH}, 2)

def train_data(params):
    return rainband.data.Files(params["source"], params["keys"], counts=params["counts"])

def train_loop(run):
    busy, began = 0, None
    for batch in run.batches():
        now = time.perf_counter()
        began = began or now
        time.sleep({STEP_SECONDS})  # stands for an accelerator, which costs the cores nothing
        (loss := run.model(batch[0]).square().mean()).backward()
        busy += time.perf_counter() - now
        run.step(loss)
    with open(run.params["result"], "w") as result:
        print(busy / (time.perf_counter() - began), file=result)
"""


def fill(s3: S3, folder: Path, kind: str, files: int, samples: int) -> tuple[str, str]:
    """Copies of one shard. Gives their patterns, on the disk and in the bucket."""
    write_shards(folder, kind, [samples], SAMPLE_WIDTH)
    shard, url = folder / f"000.{kind}", s3.folder()
    for number in range(1, files):
        (folder / f"{number:03}.{kind}").hardlink_to(shard)
    s3.store.put([str(path) for path in folder.iterdir()], f"{url}/", batch_size=8)
    return f"{folder}/*.{kind}", f"{url}/*.{kind}"


def start_and_read(url: str, kind: str, cache: Path) -> tuple[float, float]:
    """In a new process: the seconds to start, and the most megabytes in a shuffled epoch."""
    os.environ["XDG_CACHE_HOME"] = str(cache / "warm-up")
    Files(url.replace("*", "000"))  # imports and connects, which would flatter the ratio
    os.environ["XDG_CACHE_HOME"] = str(cache)
    began = time.perf_counter()
    data = Files(url, keys_of(kind))
    seconds, order, most = time.perf_counter() - began, data.shuffled(0), 0
    for at in range(0, len(data), BATCH_SIZE):
        data.fetch_ahead(order.files_from(at), 2 * data.window)
        data.__getitems__(order[at : min(at + BATCH_SIZE, len(data))].tolist())
        most = max(most, psutil.Process().memory_info().rss)
    return seconds, most / 1e6


def scale(s3: S3, folder: Path, kind: str, few: int) -> bool:
    """Tar shards come without counts, so the start reads them all."""
    figures, fork = [], multiprocessing.get_context("forkserver")
    fork.set_forkserver_preload(["rainband.data"])
    for files in (few, 10 * few):
        _, url = fill(s3, folder / f"{kind}-{files}", kind, files, BATCH_SIZE)
        with ProcessPoolExecutor(1, fork) as pool:
            figures.append(pool.submit(start_and_read, url, kind, folder / "scale").result())
    ratios = [many / few for few, many in zip(*figures, strict=True)]
    for name, *both, ratio in zip(("start, s", "memory, MB"), *figures, ratios, strict=True):
        label = f"{kind}, {few} and {10 * few} files: {name}"
        print(f"| {label} | {both[0]:.2f} | {both[1]:.2f} | {ratio:.2f} |", flush=True)
    return ratios[0] <= 10 and ratios[1] <= 1.1


def busy(
    client: rainband.Client, s3: S3, folder: Path, kind: str, steps: int, repeats: int
) -> bool:
    """The share of a worker's time that goes on computing, from its first batch to its last."""
    (model := folder / "project" / "model.py").parent.mkdir(exist_ok=True)
    model.write_text(MODEL)
    samples, result = 8 * BATCH_SIZE, folder / "result"
    sources = fill(s3, folder / f"{kind}-busy", kind, max(steps // 8, 1), samples)
    shares: dict[str, list[float]] = {source: [] for source in sources}
    for repeat in range(repeats):
        for source in sources[:: -1 if repeat % 2 else 1]:
            shutil.rmtree(folder / "cache", ignore_errors=True)
            # With counts, the start leaves the downloads to training.
            params = {"source": source, "keys": keys_of(kind), "result": str(result)}
            params["counts"] = samples if kind == "tar" else None
            run = client.submit(model, params=params, batch_size=BATCH_SIZE, solver={"lr": 1e-6})
            if failure := run.wait().failure:
                sys.exit(failure.message)
            shares[source].append(json.loads(result.read_text()))
    disk, bucket = map(statistics.median, shares.values())
    label = f"{kind}, disk and bucket: busy"
    print(f"| {label} | {disk:.1%} | {bucket:.1%} | {bucket / disk:.3f} |", flush=True)
    return bucket / disk >= 0.95


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=1)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "s3").mkdir()
        os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "XDG_CACHE_HOME": f"{folder}/cache"}
        with s3_server(folder / "s3") as s3:
            os.environ |= s3.address | s3.credentials
            print("| | first | second | ratio |\n" + "| --- " * 4 + "|")
            met = [scale(s3, folder, kind, flags.files) for kind in KINDS]
            with rainband.LocalCluster(workers=1) as cluster, cluster.client() as client:
                met += [busy(client, s3, folder, k, flags.steps, flags.repeats) for k in KINDS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
