"""A trainer's part as the lead, or as one that may become it: the files that go back."""

from collections.abc import Callable
from pathlib import Path

from rainband.trainer.files.returned import ReturnedFiles
from rainband_worker.process.ending import flush_all


class Lead:
    """It costs nothing until the user's code asks for `run.files`, or works in a project."""

    def __init__(self, open_files: Callable[[], ReturnedFiles]) -> None:
        self._open_files = open_files
        self._files: ReturnedFiles | None = None
        self.is_mine = self.is_minded = False

    def folder(self, is_done: bool) -> Path:
        """Once training `is_done`, nothing is lost by waiting for the coordinator's files."""
        if self._files is None:
            self._files = self._open_files()
            if self.is_mine:
                self._files.take_over()
        if is_done:
            self.await_files()
        return self._files.path

    def await_files(self) -> None:
        if self._files:
            self._files.await_stored()

    def hear(self, is_mine: bool) -> None:
        if self._files and is_mine != self.is_mine:
            (self._files.take_over if is_mine else self._files.step_down)()
        self.is_mine = is_mine

    def send_files(self) -> None:
        """Between steps."""
        if self._files and self.is_mine:
            self._files.send()

    def flush_files(self) -> None:
        if self._files and self.is_mine:
            flush_all()  # a script may never close its log
            self._files.flush()
