"""How long training pauses when a worker or a server is killed, beside torchft.

Four workers train M, with four servers on hosts of their own and no spares, all behind 100 Mbit/s
links. After a warm-up one gets SIGKILL, at a point of the step that differs with each repeat.
The pause is the longest time from one finished step to the next after that, less a usual step.
A step is finished once a worker has applied it, and no batch of it may be begun after that.
A worker that dies late in a step costs more, since its batch is then computed again on its own.
The exit status is 1 if a target is missed. Needs root.

    python benchmarks/recovery.py [--repeats 3] [CASE ...]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import contestant
import journal
import layouts
import links
import peers
import psutil
import torchft_peer

TARGET_SECONDS = 2.0
WARMUP, STEPS_BEFORE, STEPS = 4, 8, 16
MODEL_FILE = Path(__file__).resolve().with_name("journaled_model.py")


@dataclass(frozen=True)
class Outcome:
    step_before: float
    longest_step: float
    step_after: float
    steps_repeated: int

    @property
    def pause(self) -> float:
        return self.longest_step - self.step_before


def judge(entries: list[journal.Entry], killed_at: float) -> Outcome:
    finished = journal.finished(entries)
    if len(finished) != STEPS:
        raise RuntimeError(f"only {len(finished)} of {STEPS} steps were applied")
    spans = list(pairwise(sorted(finished.values())[WARMUP - 1 :]))
    before = [end - start for start, end in spans if end <= killed_at]
    after = [end - start for start, end in spans if end > killed_at]
    repeated = {
        entry.step
        for entry in entries
        if entry.kind == "batch" and entry.moment > max(killed_at, finished[entry.step])
    }
    return Outcome(statistics.median(before), max(after), statistics.median(after), len(repeated))


def await_moment(scratch: str, phase: float, is_over: Callable[[], bool]) -> None:
    """Returns that far into the first step after those that show the usual pace."""
    while len(moments := list(journal.finished(journal.read(scratch)).values())) < STEPS_BEFORE:
        if is_over():
            raise RuntimeError("training ended before anything was killed")
        time.sleep(0.02)
    time.sleep(max(0, moments[-1] + phase * (moments[-1] - moments[-2]) - time.monotonic()))


def kill(pid: int) -> float:
    """With its children, so that a worker's trainer gets no last word. Gives the moment."""
    parent = psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return time.monotonic()


def holder(cluster: contestant.Cluster, shard: int) -> contestant.Service:
    for service in cluster.services.values():
        lines = service.log.read_text().splitlines()
        if any(json.loads(line)["shard"] == shard for line in lines if "shard ready" in line):
            return service
    raise RuntimeError(f"no server holds shard {shard}")


def ours(shard: int | None, places: layouts.Places, params: dict, phase: float) -> float:
    """Kills that shard's server, or else a worker."""
    spec = {"model": str(MODEL_FILE), "min_workers": len(places.workers) - 1}
    with contestant.on_hosts(places) as cluster, ThreadPoolExecutor(1) as pool:
        run = pool.submit(cluster.train, params, STEPS, spec)
        try:
            await_moment(params["scratch"], phase, run.done)
            victim = cluster.services["worker-1"] if shard is None else holder(cluster, shard)
            return kill(victim.process.pid)
        finally:
            run.result()


def torchft(places: layouts.Places, params: dict, phase: float) -> float:
    job = peers.Job("torchft", params, STEPS, WARMUP, places.workers)
    with torchft_peer.training(job, places, min_workers=job.workers - 1) as workers:
        await_moment(params["scratch"], phase, lambda: any(w.poll() is not None for w in workers))
        killed_at = kill(workers.pop(1).pid)
        torchft_peer.wait(workers)
    return killed_at


@dataclass(frozen=True)
class Case:
    contestant: str
    victim: str
    play: Callable[[layouts.Places, dict, float], float]
    """Trains to the end, and gives the moment of the kill."""
    has_target: bool = False


CASES = {
    "worker": Case("Rainband", "a worker", partial(ours, None)),
    "torchft": Case("torchft", "a worker", torchft),
    "shard-0": Case("Rainband", "shard 0's server", partial(ours, 0), has_target=True),
    "shard-1": Case("Rainband", "shard 1's server", partial(ours, 1), has_target=True),
}


def measure(case: Case, data: str, phase: float) -> Outcome:
    with layouts.FOUR_APART.build() as places, tempfile.TemporaryDirectory() as scratch:
        killed_at = case.play(places, {"model": "M", "data": data, "scratch": scratch}, phase)
        outcome = judge(journal.read(scratch), killed_at)
    print(f"{case.contestant}, {case.victim}: {outcome.pause:.2f} s", file=sys.stderr)
    return outcome


def report(case: Case, outcomes: list[Outcome]) -> bool:
    """Prints a row of medians, and says whether the target is met."""
    pauses, repeated = [each.pause for each in outcomes], sum(o.steps_repeated for o in outcomes)
    is_met = not case.has_target or (statistics.median(pauses) < TARGET_SECONDS and not repeated)
    target = f"{TARGET_SECONDS} s, none again" if case.has_target else ""
    steps = zip(*((o.step_before, o.longest_step, o.step_after) for o in outcomes), strict=True)
    print(
        f"| {case.contestant} | {case.victim} | {statistics.median(pauses):.2f} "
        f"| {min(pauses):.2f}–{max(pauses):.2f} "
        f"| {' | '.join(f'{statistics.median(each):.2f}' for each in steps)} "
        f"| {repeated} | {target}{'' if is_met else ', **missed**'} |"
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if not links.available():
        sys.exit("This needs root, ip and tc.")
    outcomes: dict[str, list[Outcome]] = {name: [] for name in args.cases or CASES}
    if "torchft" in outcomes and not torchft_peer.available():
        print(torchft_peer.MISSING, file=sys.stderr)
        del outcomes["torchft"]

    with tempfile.TemporaryDirectory() as folder:
        data = contestant.prepare_data(Path(folder))
        for repeat in range(args.repeats):
            for name, own in outcomes.items():
                own.append(measure(CASES[name], data, (repeat + 0.5) / args.repeats))
    print(
        "| contestant | killed | pause, s | range | a step before | the longest | a step after "
        "| finished steps computed again | target |\n" + "| --- " * 9 + "|"
    )
    are_met = [report(CASES[name], own) for name, own in outcomes.items()]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
