"""What a run's events and its end look like, in a terminal and in the console."""

import re
from collections import defaultdict

from rainband.errors import SpecError
from rainband.records import Event, RunInfo
from rainband.stats import WorkerStats
from rainband.text import abridged, counted, duration, measurements, printable

_RANK = re.compile(r"\[rank(\d{1,4})\] ")
"""What a worker puts before each line that a torchrun script prints."""


def describe(event: Event) -> str | None:
    """The line that an event deserves, if any."""
    match event.kind:
        case "eval":
            line = f"eval at step {event.step:,}: {measurements(event.values)}"
        case "output":
            is_unlabelled = event.node and not _RANK.match(event.text)
            line = f"[{event.node}] {event.text}" if is_unlabelled else event.text
        case "notice" | "reconnecting":
            line = event.text
        case _:
            return None
    return printable(line)


def log_line(event: Event) -> str:
    if event.kind != "state":
        return describe(event) or ""
    return f"the run {'has' if event.text in ('completed', 'failed') else 'is'} {event.text}"


def workers_text(run: RunInfo) -> str:
    """Who holds it, and how many may."""
    names = ", ".join(" + ".join(group) for group in run.groups) or ", ".join(run.workers)
    bound = "it needs" if run.is_torchrun else "at most"
    most = run.most_workers if run.group_size == 1 else most_text(run)
    return f"{names or 'none'} ({bound} {most})"


def most_text(run: RunInfo) -> str:
    """`most_workers`, with what it counts."""
    most, size = run.most_workers, run.group_size
    if size == "auto":
        return f"{most:,} process{'es' * (most != 1)}"
    return counted(most, "worker") if size == 1 else f"{counted(most, 'group')} of {size}"


def check_has_rank(run: RunInfo, rank: int) -> None:
    if not run.is_torchrun:
        raise SpecError(f"{run.name} has no ranks, since it is not a run of a torchrun script")
    if not 0 <= rank < run.most_processes:
        raise SpecError(f"{run.name} has no rank {rank}; its last is {run.most_processes - 1}")


def is_for_rank(line: str, rank: int | None) -> bool:
    """A rank's log has every line but those that other ranks printed. None stands for all."""
    return rank is None or not (label := _RANK.match(line)) or int(label[1]) == rank


def failure_report(run: RunInfo) -> str:
    """The cause in one line, then the user's own traceback if there is one."""
    if run.failure is None:
        return printable(f"run {run.name} failed")
    failure = run.failure
    where = f" on {failure.node}" if failure.node and failure.node not in failure.message else ""
    where += " after its training, which is saved" if failure.after_training else ""
    report = f"run {run.name} failed{where}: {failure.message}\n{failure.traceback}"
    return printable(report.rstrip())


def bench_report(run: RunInfo) -> str:
    """A paragraph for each fault, since workers often share one."""
    victims: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for failure in run.benched:
        victims[failure.message, failure.traceback].append(failure.node)
    paragraphs = (
        f"suspended {', '.join(names)}: {message}\n{traceback}".rstrip()
        for (message, traceback), names in victims.items()
    )
    return printable("\n\n".join(paragraphs))


def scores(run: RunInfo, width: int | None = None) -> str:
    """With their step, unless they are the final ones. `width` shortens all but that."""
    text = measurements(run.eval)
    step = f" (at step {run.eval_step:,})" if text and run.eval_step is not None else ""
    return (abridged(text, width - len(step)) if width else text) + step


def steps_text(steps: int, total: int) -> str:
    """Only a torchrun script knows its own total."""
    return f"{steps:,}/{total:,}" if total else f"{steps:,}"


def mode_of(run: RunInfo) -> str:
    return "torchrun" if run.is_torchrun else str(run.spec["mode"]["type"])


def resumption(run: RunInfo) -> str:
    """Where a run that has just been resumed goes on."""
    return "from the files that it has saved" if run.is_torchrun else f"from step {run.steps:,}"


def weights_step(run: RunInfo) -> int:
    """Early stopping goes back to the best weights, so they may be older than the last step."""
    return run.steps if run.best_step is None else run.best_step


def ended_early(run: RunInfo) -> bool:
    return run.state == "completed" and run.steps < run.total_steps


def link_figures(worker: WorkerStats) -> list[str]:
    """Its link's rate, and how busy that was."""
    if worker.link_rate is None:
        return ["-", "-"]
    return [f"{worker.link_rate / 1e6:,.1f} Mbit/s", f"{worker.link_busy:.0%}"]


def outcome(run: RunInfo) -> str:
    work, time = counted(run.steps, "step"), f"in {duration(run.seconds)}"
    if run.samples or not (run.steps or run.is_torchrun):  # a script may draw its own batches
        work += f", {counted(run.samples, 'sample')}"
        time += f" ({run.samples_per_second:,.0f} samples/s)"
    lines = [f"{run.name} {run.state}: {work} {time}"]
    if run.skipped:
        lines.append(f"skipped: {run.skipped:,} batches that were not finite")
    for failure in run.benched:
        cause = abridged(" ".join(failure.message.split()), 200)
        lines.append(f"suspended {failure.node}: {cause}")
    if run.best_step is not None:
        lines.append(f"early stopping kept the weights of step {run.best_step:,}")
    if run.starts > 1:
        lines.append(f"starts: {run.starts:,}")
    if run.eval:
        lines.append(f"{'logged' if run.is_torchrun else 'eval'}: {scores(run)}")
    elif run.is_torchrun and run.loss is not None:
        lines.append(f"logged: {measurements({'loss': run.loss})}")
    return printable("\n".join(lines))
