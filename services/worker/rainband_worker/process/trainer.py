"""The trainer, which builds and runs the user's code for one seat in one run."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

import torch

from rainband.errors import ModelError
from rainband.node.run_files import RunFiles
from rainband.spec import RunSpec
from rainband.trainer.code import workplace
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.tracebacks import users_traceback
from rainband.trainer.data.batches import Batches
from rainband.trainer.data.data_view import Sampling
from rainband.trainer.driver import Driver
from rainband.trainer.ending import NoResult
from rainband.trainer.files.project import ProjectFolder
from rainband.trainer.group.follower import FollowerSeat
from rainband.trainer.link.crew import Crew
from rainband.trainer.link.heartbeat import Heartbeat
from rainband.trainer.loop import LoopRun
from rainband.trainer.model.replica import Replica
from rainband.trainer.script import run_code
from rainband.trainer.seat import Dismissed, Seat
from rainband.trainer.setup import Setup
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.failures import failure_of
from rainband_worker.process.origin import Origin
from rainband_worker.process.seat import ClusterSeat, load_state
from rainband_worker.process.settings import Settings


class Trainer:
    def __init__(
        self,
        settings: Settings,
        feed: AssignmentFeed,
        crew: Crew | None,
        on_begin: Callable[[], None],
    ) -> None:
        self._crew = crew
        self._settings, self._feed, self._on_begin = settings, feed, on_begin
        self._spec = RunSpec.from_json(feed.current.spec_json)
        self._seat: ClusterSeat | None = None
        self._driver: Driver | None = None
        self._run: LoopRun | None = None
        self._project: ProjectFolder | None = None
        self._heartbeat = Heartbeat(settings.security, lambda: feed.current)

    def train(self) -> NoReturn:
        torch.set_num_threads(self._feed.current.threads)
        try:
            self._run_code()
        finally:
            self._heartbeat.stop()
            if self._seat:
                self._seat.close()
        raise Dismissed

    def _run_code(self) -> None:
        """Only the lead's ending counts: another worker lacks what the lead alone has written."""
        try:
            path = workplace.enter(self._settings.folder, self._spec)
            self._project = ProjectFolder(self._settings.folder) if self._spec.project else None
            run_code(path, self._spec, self._begin)
            assert self._run is not None
            if self._seat is None:  # a follower, whose code has left its loop unfinished
                self._run.finish()
                return
            seat, ended_as_lead, result = self._seat, self._seat.has_lead, None
            with suppress(NoResult):
                result = self._run.finish()
        except (Exception, SystemExit) as error:
            if not (self._seat and self._driver and self._driver.is_done):
                if self._seat and self._driver and not isinstance(error, ModelError):
                    with suppress(Dismissed, Exception):
                        self._driver.hand_over()
                raise
            seat, ended_as_lead, result = self._seat, False, None
            self._report_late_error(seat, error)
        seat.wind_up(ended_as_lead, result)

    def _report_late_error(self, seat: ClusterSeat, error: BaseException) -> None:
        failure = failure_of(error, self._settings, self._feed.current)
        failure.traceback = users_traceback(error, self._settings.folder)
        if seat.has_lead:
            seat.fail_run(failure)
        print(
            f"an error after the loop counts only on the lead, and not here: {failure.message}",
            flush=True,
        )

    def _begin(self, recipe: Recipe) -> LoopRun:
        settings, feed = self._settings, self._feed
        batches = Batches(recipe, self._spec)
        has_gpu = settings.device != "cpu"
        if self._crew and not self._crew.is_head:
            setup = Setup(recipe, batches, has_gpu)
            seat, replica = self._follow(setup, self._crew)
        else:
            sampling = Sampling(batches)  # it forks too
            setup = Setup(recipe, batches, has_gpu)
            seat, replica = self._take_seat(setup, sampling)
        self._driver = Driver(seat, setup, replica)
        self._run = LoopRun(self._driver, setup, feed.current.run_name, feed.current.run_id)
        self._on_begin()
        return self._run

    def _take_seat(self, setup: Setup, sampling: Sampling) -> tuple[Seat, Replica]:
        feed, files, project = self._feed, self._files, self._project
        origin = Origin(feed, files, self._spec)
        feed.await_approval(*sampling.views())
        self._heartbeat.start(partial(self._awaits_link, files))
        replica = origin.adopt(setup)
        if project:
            project.leave_out_downloads()
        self._seat = ClusterSeat(
            self._settings, feed, files, origin, setup.plan.spec, replica.layout, project
        )
        self._seat.crew = self._crew
        return self._seat, replica

    def _follow(self, setup: Setup, crew: Crew) -> tuple[Seat, Replica]:
        origin = Origin(self._feed, self._files, self._spec)
        self._feed.wait(lambda assignment: not assignment.held)
        replica = origin.adopt(setup)
        files, load = Path(f"{self._settings.folder}-files"), partial(load_state, self._files)
        return FollowerSeat(crew, setup.plan.spec, files, origin.read_frozen, load), replica

    def _awaits_link(self, files: RunFiles) -> bool:
        return files.is_transferring or bool(self._seat and self._seat.awaits_servers)

    @cached_property
    def _files(self) -> RunFiles:
        """Not before the last fork."""
        settings, feed = self._settings, self._feed
        run_id, security = feed.current.run_id, settings.security.for_run(feed.current.credential)
        return RunFiles(feed.coordinator, security, run_id, lambda: feed.must_leave_at_once)
