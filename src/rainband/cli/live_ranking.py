"""Shows a sweep as it goes: a live table on a terminal, and otherwise a line for each change."""

import sys

import rainband
from rainband.calls import sweep_report as report
from rainband.cli import output
from rainband.launch.progress import is_terminal
from rainband.records import SweepInfo


def follow(sweep: "rainband.Sweep") -> SweepInfo:
    return _as_table(sweep) if is_terminal(sys.stderr) else _as_lines(sweep)


def _as_table(sweep: "rainband.Sweep") -> SweepInfo:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        console.show_cursor()
        for info in sweep.watch():
            text = f"{report.ranking(info, max(console.height - 5, 1))}\n\n{report.tally(info)}"
            live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
    return info


def _as_lines(sweep: "rainband.Sweep") -> SweepInfo:
    states: dict[int, str] = {}
    for info in sweep.watch():
        for trial in sorted(info.trials, key=lambda trial: trial.number):
            if trial.state != states.get(trial.number, "queued"):
                states[trial.number] = trial.state
                scored = trial.score is not None and trial.state != "running"
                result = f"{info.metric} {trial.score:.4g}" if scored else trial.failure
                news = f"trial {trial.number} {trial.state} ({report.describe(trial)})"
                output.remark(f"{news}: {result}" if result else news)
    return info
