"""How commands print: results on stdout, as text or JSON, and remarks on stderr."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rainband.calls.out_folder import OutFolder, strict_json
from rainband.records import RunInfo
from rainband.reports.run_report import ended_early, scores, steps_text
from rainband.text import abridged, measurements, printable, table


def say(text: str) -> None:
    print(printable(text), flush=True)


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(value: object) -> None:
    print(strict_json(value, indent=2).decode(), end="")


def print_table(heads: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    if rows:
        print(table(heads, rows))
    else:
        remark(if_empty)


def print_fields(fields: Mapping[str, object]) -> None:
    """Those that are empty are left out."""
    first, *rest = ([f"{name}:", str(value)] for name, value in fields.items() if value)
    print(table(first, rest))


def name_files(folder: OutFolder, run: RunInfo) -> None:
    if folder.files.path.is_dir():
        say(f"files: {folder.files.path}")
    elif run.is_torchrun:
        remark("no file has come back: only those under the script's working directory do")


def run_json(run: RunInfo) -> dict[str, Any]:
    return asdict(run) | {"samples_per_second": run.samples_per_second}


def print_runs(runs: Iterable[RunInfo], if_empty: str) -> None:
    rows = [
        [
            run.id,
            run.name,
            run.owner,
            run.state,
            _steps(run),
            f"{run.held_workers}/{run.most_workers}" * run.is_active,
            moment(run.submitted_at),
            remark_on(run),
        ]
        for run in runs
    ]
    heads = ["id", "name", "owner", "state", "steps", "workers", "submitted", "latest"]
    print_table(heads, rows, if_empty)


def _steps(run: RunInfo) -> str:
    if ended_early(run):
        return f"{run.steps:,} (ended early)"
    return steps_text(run.steps, run.total_steps) if run.steps or run.total_steps else ""


def remark_on(run: RunInfo) -> str:
    if run.failure:
        return abridged(run.failure.message)
    if run.is_active and run.benched:
        return abridged(f"{run.benched[0].node} is suspended: {run.benched[0].message}")
    loss = measurements({} if run.loss is None else {"loss": run.loss})
    return abridged(run.reason) or scores(run, width=60) or loss


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
