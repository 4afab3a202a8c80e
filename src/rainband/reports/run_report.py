"""What a run's events and its end look like, in a terminal and in the console."""

from collections import defaultdict

from rainband.records import Event, RunInfo
from rainband.stats import WorkerStats
from rainband.text import abridged, counted, duration, measurements, printable


def describe(event: Event) -> str | None:
    """The line that an event deserves, if any."""
    match event.kind:
        case "eval":
            line = f"eval at step {event.step:,}: {measurements(event.values)}"
        case "output":
            line = f"[{event.node}] {event.text}" if event.node else event.text
        case "notice" | "reconnecting":
            line = event.text
        case _:
            return None
    return printable(line)


def log_line(event: Event) -> str:
    if event.kind != "state":
        return describe(event) or ""
    return f"the run {'has' if event.text in ('completed', 'failed') else 'is'} {event.text}"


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
    if run.samples or not run.steps:  # they are unknown if a script draws its own batches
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
    if run.eval:
        lines.append(f"eval: {scores(run)}")
    return printable("\n".join(lines))
