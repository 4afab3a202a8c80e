"""Shows a run's events as they come: a bar on a terminal, and otherwise plain lines."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TextIO

from rainband.records import Event, Listener, RunInfo
from rainband.reports.run_report import describe, steps_text
from rainband.text import duration, printable

LINE_SECONDS = 5.0
_WINDOW_SECONDS = 10.0


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def display(stream: TextIO) -> contextlib.AbstractContextManager[Listener]:
    if is_terminal(stream):
        return progress_bar(stream)
    return contextlib.nullcontext(PlainLines(stream))


@contextlib.contextmanager
def progress_bar(stream: TextIO) -> Iterator[Listener]:
    """The run's other lines scroll above it. Only a terminal pays for importing rich."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.spinner import Spinner
    from rich.text import Text

    console = Console(file=stream, force_terminal=True, force_jupyter=False)
    column = BarColumn()
    bar = Progress(column, TextColumn("{task.description}", markup=False), console=console)
    task, spinner = bar.add_task("", visible=False), Spinner("dots", "starting")
    pace, lines = Pace(), deque[str]()

    def hear(event: Event) -> None:
        if run := event.run:
            steps, total = run.steps, run.total_steps
            label = "  ".join([steps_text(steps, total), *pace.figures(run)])
            bar.update(task, completed=steps, total=total, description=label, visible=total > 0)
            # With no total there is no bar, and the spinner has the figures.
            doing = f"step {label}" if steps else "running" if run.ranks else "starting"
            spinner.text = Text(printable(run.reason or ("" if total else doing)))
        elif (line := describe(event)) is not None:
            lines.append(line)
            if event.kind == "reconnecting":
                spinner.text = Text("waiting for the coordinator")

    def frame() -> Group:
        # Lines go out a frame at a time: redrawing for each could not keep up with a chatty run.
        if news := [lines.popleft() for _ in range(len(lines))]:
            console.print(Text("\n".join(news)), soft_wrap=True)
        column.bar_width = min(max(console.width - 66, 6), 40)
        return Group(bar, spinner) if spinner.text else Group(bar)

    # Left alone, rich would send our caller's standard output to this stream.
    with Live(
        console=console,
        get_renderable=frame,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ):
        console.show_cursor()  # or a launcher that is killed would leave the terminal without one
        yield hear


class Pace:
    """Speed over the last few seconds of training, so that it follows a change of workers."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int, int]] = deque([(0.0, 0, 0)])

    def figures(self, run: RunInfo) -> list[str]:
        """Takes in the run's new state, and gives loss, speed and time left as far as known."""
        recent = self._recent
        now = (run.seconds, run.steps, run.samples)
        if run.seconds < recent[-1][0] or run.steps < recent[-1][1]:  # a rollback
            recent.clear()
            recent.append((0.0, 0, 0))
        if now != recent[-1]:
            recent.append(now)
        while len(recent) > 2 and run.seconds - recent[1][0] >= _WINDOW_SECONDS:
            recent.popleft()
        seconds, steps, samples = (new - old for new, old in zip(now, recent[0], strict=True))
        figures = [] if run.loss is None else [f"loss {run.loss:.4g}"]
        if seconds > 0 and steps > 0:
            if run.samples:
                figures.append(f"{samples / seconds:,.0f} samples/s")
            else:  # a script draws its own batches
                figures.append(f"{steps / seconds:,.1f} steps/s")
            if run.total_steps > run.steps:
                figures.append(f"{duration((run.total_steps - run.steps) * seconds / steps)} left")
        return figures


class PlainLines:
    """For logs: every event, but progress at most once in `LINE_SECONDS`."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        self._pace = Pace()
        self._steps = 0
        self._steps_due = self._reason_due = float("-inf")
        self._reason = ""

    def __call__(self, event: Event) -> None:
        if event.run:
            self._show_reason(event.run)
            self._show_steps(event.run)
        elif (line := describe(event)) is not None:
            self._write(line)

    def _show_reason(self, run: RunInfo) -> None:
        # A reason is printed when it changes, but one that comes and goes is not news each time.
        reason = re.sub(r",? for \d+ s( now)?$", "", run.reason)  # nor is each second of a wait
        if not reason:
            if self._clock() >= self._reason_due:
                self._reason = ""
        elif run.is_active and reason != self._reason:
            self._reason, self._reason_due = reason, self._clock() + LINE_SECONDS
            self._write(printable(run.reason))

    def _show_steps(self, run: RunInfo) -> None:
        figures = self._pace.figures(run)
        if run.steps != self._steps and (self._clock() >= self._steps_due or not run.is_active):
            self._steps, self._steps_due = run.steps, self._clock() + LINE_SECONDS
            self._write(", ".join([f"step {steps_text(run.steps, run.total_steps)}", *figures]))

    def _write(self, line: str) -> None:
        # Ctrl-C also ends the `tee` that we write to, and the run must still be saved.
        with contextlib.suppress(OSError):
            self._stream.write(line + "\n")
            self._stream.flush()
