"""The progress bar that a terminal gets, with the run's other lines scrolling above it."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from rainband.launch.progress import Pace
from rainband.records import Event, Listener
from rainband.text.reports import describe
from rainband.text.words import printable

_FRAME_SECONDS = 0.2


@contextlib.contextmanager
def progress_bar(stream: TextIO) -> Iterator[Listener]:
    console = Console(file=stream, force_terminal=True, force_jupyter=False)
    bar = _Bar()
    done = threading.Event()
    # Left alone, rich would send our caller's standard output to this stream.
    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def draw() -> None:
        live.update(bar.render(console.width))
        # Lines go out a frame at a time: redrawing for each could not keep up with a chatty run.
        if lines := [bar.lines.popleft() for _ in range(len(bar.lines))]:
            console.print(Text("\n".join(lines)), soft_wrap=True)
        live.refresh()

    def animate() -> None:
        while not done.wait(_FRAME_SECONDS):
            draw()

    with live:
        console.show_cursor()  # or a launcher that is killed would leave the terminal without one
        animator = threading.Thread(target=animate, daemon=True)
        animator.start()
        try:
            yield bar.hear
        finally:
            done.set()
            animator.join()
            draw()


class _Bar:
    def __init__(self) -> None:
        self.lines: deque[str] = deque()
        self._pace = Pace()
        self._spinner = Spinner("dots")
        self._reason = "starting"
        self._figures = ""
        self._steps = (0, 0)

    def hear(self, event: Event) -> None:
        if run := event.run:
            self._steps = (run.steps, run.total_steps)
            self._figures = "  ".join(self._pace.figures(run))
            self._reason = run.reason or ("" if run.total_steps else "starting")
        elif (line := describe(event)) is not None:
            self.lines.append(line)
            if event.kind == "reconnecting":
                self._reason = "waiting for the coordinator"

    def render(self, width: int) -> RenderableType:
        rows: list[RenderableType] = []
        steps, total = self._steps
        if total:
            label = Text(f"{steps:,}/{total:,}  {self._figures}", overflow="ellipsis")
            row = Table.grid(Column(), Column(no_wrap=True), padding=(0, 1))
            row.add_row(ProgressBar(total, steps, width=min(max(width - 66, 6), 40)), label)
            rows.append(row)
        if self._reason:
            self._spinner.update(text=Text(printable(self._reason)))
            rows.append(self._spinner)
        return Group(*rows)
