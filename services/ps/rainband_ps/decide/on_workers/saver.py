"""Checkpoints that a worker takes, when shard 0 asks it to."""

from collections.abc import Container

from rainband.job.position import RunPosition
from rainband.v1.node_pb2 import CheckpointPart, Ending
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.run import Run
from rainband_ps.decide.tally import progress_of

_NOTHING = RunPosition(generation=-1)


class WorkerSaver:
    """It notes that a checkpoint is wanted, and the order goes out with some worker's next task."""

    def __init__(self, run: Run, steps: StepLog, newest: RunPosition) -> None:
        self._run, self._steps = run, steps
        self.newest, self.file = newest, ""
        """Of the newest checkpoint that the coordinator has."""
        self.is_wanted = False
        self.urgent_steps: set[int] = set()
        """Nothing goes on from any of these until it has been saved."""
        self.ending: Ending | None = None
        """Once the generation is over but for its last checkpoint."""
        self._ordered: dict[int, RunPosition] = {}
        """By the order's number, which stands for a commit."""
        self._unconfirmed: int | None = None
        self._count = self._newest_number = self._taker = 0
        self._numbers: dict[int, list[int]] = {}
        """By seat, its latest two orders."""

    @property
    def under_way(self) -> RunPosition | None:
        return self._ordered[self._unconfirmed] if self._unconfirmed else None

    @property
    def is_up_to_date(self) -> bool:
        return self.newest == self._run.position()

    @property
    def loadable_step(self) -> int | None:
        """Of the newest checkpoint, if a worker can load it and catch up from there."""
        step = self._steps.step_of(self.newest, seat=None)
        return step if self.file != "origin" and self._steps.reaches(step) else None

    @property
    def newcomers_step(self) -> int | None:
        """Of the checkpoint that a newcomer will start from, if the kept steps lead on from it."""
        steps = (self._steps.step_of(each, seat=None) for each in (self.newest, self.under_way))
        return next(filter(self._steps.reaches, steps), None)

    def save(self, now: float) -> None:
        self.is_wanted = True

    def save_urgently(self, now: float) -> None:
        self.urgent_steps.add(self._run.tally.steps)

    def end(self, complete: bool, stopped: bool) -> None:
        self.ending = Ending(complete=complete, stopped=stopped)

    def order(self, session: int, complete: bool, now: float) -> CheckpointPart:
        run = self._run
        seat, position = run.member(session).seat, run.position()
        self._unconfirmed = self._count = self._count + 1
        self._ordered[self._count], self._taker, self.is_wanted = position, session, False
        self._numbers[seat] = [*self._numbers.get(seat, ())[-1:], self._count]
        run.save_timer.restart(self._steps.next, now)
        return CheckpointPart(
            commit=self._count,
            progress=progress_of(run.plan, position),
            complete=complete,
            points=run.tally.take_points_to_save(),
        )

    def confirm(self, number: int, file: str) -> None:
        """The coordinator has that order's checkpoint."""
        self.file = file
        if self._unconfirmed is not None and number >= self._unconfirmed:
            self._unconfirmed = None
        if number in self._ordered:
            self.newest, self._newest_number = self._ordered[number], number
        self._ordered = {later: each for later, each in self._ordered.items() if later > number}

    def distrust(self, seat: int) -> None:
        """Its state has proved wrong, so what it has saved is no state of the run's."""
        for number in self._numbers.pop(seat, ()):
            if number == self._newest_number:
                self.newest, self.is_wanted = _NOTHING, True
            elif number in self._ordered:
                self._ordered[number], self.is_wanted = _NOTHING, True

    def give_up_unless_in(self, sessions: Container[int]) -> None:
        if self._unconfirmed and self._taker not in sessions:
            self._unconfirmed, self.is_wanted = None, True
