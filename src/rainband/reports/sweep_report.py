"""A sweep's trials as a table for the terminal, and as one for a spreadsheet."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence

from rainband.records import SweepInfo, Trial
from rainband.reports.run_report import steps_text
from rainband.stores import has_any
from rainband.text import abridged, printable, table

TRIALS, BEST = "trials.csv", "best"
STATE = ".rainband/sweep"
"""The embedded cluster's, which is kept until the results have been written."""
_STATES = ("completed", "running", "waiting", "queued", "paused", "stopped", "failed")
# What a spreadsheet would take for a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(r"\s*[=+\-@].*|\t.*|\d[\d\s.,:/%e+-]*|true|false", re.DOTALL | re.IGNORECASE)


def holds_sweep(folder: str | os.PathLike[str]) -> bool:
    return has_any(folder, map(str, (TRIALS, BEST, STATE)))


def tally(sweep: SweepInfo) -> str:
    return in_words(sweep.counts, sweep.waiting)


def in_words(counts: Mapping[str, int], waiting: int) -> str:
    """The trials by state, with those that are `waiting` set apart from the running ones."""
    shown = {**counts, "running": counts.get("running", 0) - waiting, "waiting": waiting}
    return ", ".join(f"{shown[state]:,} {state}" for state in _STATES if shown.get(state))


def describe(trial: Trial) -> str:
    return ", ".join(f"{key} {_shown(value)}" for key, value in trial.values.items())


def ranking(sweep: SweepInfo, most: int | None = None) -> str:
    """With `most`, only so many trials: those that are running, and then the best."""
    keys = list(sweep.spec["sweep"]["space"])
    kept = {t.number for t in sorted(sweep.trials, key=lambda t: t.state != "running")[:most]}
    rows = [
        [
            "" if trial.score is None else str(rank),
            str(trial.number),
            "waiting" if trial.is_waiting else trial.state,
            "" if trial.score is None else f"{trial.score:.4g}",
            *(abridged(_shown(trial.values.get(key, "")), 24) for key in keys),
            steps_text(trial.steps, trial.total_steps) if trial.steps or trial.total_steps else "",
            trial.run_name or "",
            abridged(trial.failure or trial.reason, 80),
        ]
        for rank, trial in enumerate(sweep.trials, 1)
        if trial.number in kept
    ]
    return table(["rank", "trial", "state", sweep.metric, *keys, "steps", "run", ""], rows)


def verdict(sweep: SweepInfo) -> str:
    lines = [f"{sweep.name} {sweep.state}: {tally(sweep)}"]
    if best := sweep.best:
        lines.append(
            f"best: trial {best.number}, {sweep.metric} {best.score:.4g}: {describe(best)}"
        )
    return printable("\n".join([*lines, *sweep.notes]))


def restart_warning(sweep: SweepInfo, number: int) -> str | None:
    """What restarting that trial takes out of the ranking, if anything."""
    trial = next((trial for trial in sweep.trials if trial.number == number), None)
    if trial is None or trial.score is None:
        return None
    was_best = ", the best so far," if sweep.best and sweep.best.number == number else ""
    results = "files" if sweep.spec.get("torchrun") else "weights"
    return (
        f"trial {number}'s {sweep.metric} of {trial.score:.4g}{was_best} is no longer ranked; "
        + (trial.reason or f"its {results} stay in the run {trial.run_name}")
    )


def trials_csv(sweep: SweepInfo) -> bytes:
    keys = list(sweep.spec["sweep"]["space"])
    others = [name for name in _metrics(sweep.trials) if name != sweep.metric]
    heads = ["rank", "trial", "state", *keys, sweep.metric, *others]
    rows: list[Sequence[object]] = [
        [*heads, "steps", "seconds", "run", "failure", "eval_step", "reason"]
    ]
    rows += (
        [
            *(None if trial.score is None else rank, trial.number, trial.state),
            *map(trial.values.get, keys),
            *(trial.score, *map(trial.eval.get, others)),
            *(trial.steps, round(trial.seconds, 3), trial.run_name, trial.failure),
            *(trial.eval_step, trial.reason),
        ]
        for rank, trial in enumerate(sweep.trials, 1)
    )
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    # Without the mark, Excel reads the file in the system's code page.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "replace")


def _cell(value: object) -> object:
    if value is None:
        return None
    text = printable(_shown(value))  # first, since an escape sequence could hide a formula
    return f"'{text}" if isinstance(value, str) and _NOT_TEXT.fullmatch(text) else text


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _metrics(trials: Sequence[Trial]) -> list[str]:
    return sorted({name for trial in trials for name in trial.eval})
