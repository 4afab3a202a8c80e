"""The trainer of a torchrun script's seat. It restores the run's files, starts the script for each
of the seat's ranks, and tells the coordinator of its steps, its files and its end."""

import math
import signal
import time
from contextlib import closing
from multiprocessing import connection

from rainband.node.run_files import RunFiles
from rainband.trainer.files.captures import Captures
from rainband.trainer.files.rank_folder import RankFolder
from rainband.trainer.seat import Dismissed
from rainband.v1.node_pb2 import AttachRequest, RankReport, WorkerAssignment
from rainband.v1.run_pb2 import POINT_KIND_LOG, POINT_KIND_TRAIN, Failure
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.ending import death_of
from rainband_worker.process.script import Logged, News, Raised, ScriptProcess, Stepped
from rainband_worker.process.settings import Settings

GRACE_SECONDS = 30.0
"""From SIGTERM to SIGKILL, as torchrun has it."""
_POLL_SECONDS, _REPORT_SECONDS = 0.02, 0.2
_HOLD_SECONDS = 2.0
"""For which a rank stands still for the seat's others, which may need it to get to their step."""


def serve_rank(
    settings: Settings, feed: AssignmentFeed, scripts: list[ScriptProcess]
) -> Failure | None:
    """Gives what the script has failed with. After any other end, it waits to be dismissed."""
    feed.wait(lambda now: now.HasField("rank") and now.HasField("placement"))
    assignment, folder = feed.current, RankFolder(settings.folder)
    security = settings.security.for_run(assignment.credential)
    remote = RunFiles(
        feed.coordinator, security, assignment.run_id, lambda: feed.must_leave_at_once
    )
    with closing(remote):
        stored = folder.restore(remote)
        if feed.leaving:
            raise Dismissed
        for script in scripts:
            script.start(assignment, assignment.rank.number * len(scripts) + script.process, stored)
        failure = _Ranks(feed, scripts, Captures(folder, remote, assignment.rank)).see_through()
    if failure is None:
        feed.wait(lambda _: False)
    return failure


class _Ranks:
    def __init__(
        self, feed: AssignmentFeed, scripts: list[ScriptProcess], captures: Captures
    ) -> None:
        self._feed, self._scripts, self._captures = feed, scripts, captures
        self._report = RankReport(run_id=feed.current.run_id, seat=feed.current.seat)
        self._reported, self._reported_at = RankReport(), 0.0
        self._told: WorkerAssignment | None = None
        self._logged: dict[str, float] = {}
        """Since the latest step."""
        self._first_step_at = 0.0
        self._kill_at: float | None = None
        """Set once the script has been sent SIGTERM."""
        self._exiting: set[ScriptProcess] = set()
        """Those that have raised SystemExit since."""
        self._failed: ScriptProcess | None = None
        """The first."""
        self._held: dict[ScriptProcess, float] = {}
        """Since when each has stood still for a capture."""

    def see_through(self) -> Failure | None:
        scripts, captures, report = self._scripts, self._captures, self._report
        while running := [script for script in scripts if script.code is None]:
            connection.wait([s.connection for s in running if not s.has_hung_up], _POLL_SECONDS)
            heard = {script: list(script.look()) for script in running}
            # A death comes before the errors that it has caused in the others.
            for script in sorted(running, key=lambda script: (script.code or 0) >= 0):
                for news in heard[script]:
                    self._hear(script, news)
                if script.code is not None:
                    self._note_exit(script)
            self._capture_if_still()
            self._pass_on_orders()
            self._say()
        was_ended = self._kill_at is not None
        self._close_points()
        report.has_ended = len(report.ended) == len(scripts)
        is_orderly = all(not script.code or script in self._exiting for script in scripts)
        is_cut_off = was_ended and self._failed is None
        captures.take_last(is_orderly, is_cut_off)
        self._say(at_once=True)  # the other ranks may be waiting to hear of its end
        while captures.state()[1]:
            self._say()
            time.sleep(_POLL_SECONDS)
        self._say(at_once=True)
        return report.failure if report.HasField("failure") else None

    def _hear(self, script: ScriptProcess, news: News) -> None:
        match news:
            case Stepped(time_ns, began_at):
                script.steps += 1
                if script.process == 0:
                    self._note_step(time_ns, began_at)
                if script.steps == script.next_hold == self._captures.next_step:
                    self._held[script] = time.monotonic()
                elif script.steps == script.next_hold:
                    script.let_go(self._captures.next_step)
            case Logged(values):
                self._logged |= values
                self._report.logged.update(values)
            case Raised(_, is_exit) if self._kill_at is not None:
                self._exiting.update([script] if is_exit else [])
            case Raised(failure, _):
                self._fail(script, Failure.FromString(failure))

    def _note_step(self, time_ns: int, began_at: int) -> None:
        captures, report, now = self._captures, self._report, time.monotonic()
        if not captures.steps:
            report.began_at = captures.began_at = began_at
            self._first_step_at = now
        self._close_points()
        captures.note_step(time_ns)
        report.steps, report.seconds = captures.steps, now - self._first_step_at

    def _note_exit(self, script: ScriptProcess) -> None:
        self._held.pop(script, None)
        if self._kill_at is not None:
            return
        if script.code:
            self._fail(script, Failure(message=death_of("the script", script.code)))
        else:
            self._report.ended.append(script.process)

    def _fail(self, script: ScriptProcess, failure: Failure) -> None:
        if self._failed is None:
            self._failed, failure.message = script, self._of_rank(script, failure.message)
            self._report.failure.CopyFrom(failure)
            self._say(at_once=True)

    def _of_rank(self, script: ScriptProcess, message: str) -> str:
        rank = self._feed.current.rank.number * len(self._scripts) + script.process
        return f"rank {rank}: {message}"

    def _capture_if_still(self) -> None:
        held, captures = self._held, self._captures
        began = min(held.values(), default=math.inf)
        is_still = all(script in held or script.code == 0 for script in self._scripts)
        if held and (is_still or time.monotonic() > began + _HOLD_SECONDS):
            if self._scripts[0] in held:
                captures.take(time.monotonic() if is_still else began, is_still)
            for script in held:
                script.let_go(captures.next_step)
            held.clear()

    def _close_points(self) -> None:
        values, self._logged, report = self._logged, {}, self._report
        step = report.began_at + report.steps
        if not report.HasField("began_at"):  # it has taken no step, and its place is not known
            return
        if "loss" in values:
            report.points.add(kind=POINT_KIND_TRAIN, step=step, values={"loss": values.pop("loss")})
        if values:
            report.points.add(kind=POINT_KIND_LOG, step=step, values=values)

    def _pass_on_orders(self) -> None:
        assignment, now = self._feed.current, time.monotonic()
        if assignment is not self._told:
            self._told = assignment
            for script in self._scripts:
                script.tell(assignment)
        if not self._feed.leaving:
            return
        others = [script for script in self._scripts if script is not self._failed]
        if self._kill_at is None:
            self._kill_at = now + GRACE_SECONDS
            for script in others:
                script.signal(signal.SIGTERM)
        for script in others if now > self._kill_at else ():
            script.signal(signal.SIGKILL)

    def _say(self, at_once: bool = False) -> None:
        report, now = self._report, time.monotonic()
        if not at_once and now < self._reported_at + _REPORT_SECONDS:
            return
        stored, report.is_sending = self._captures.state()
        report.has_ended &= not self._captures.has_given_up
        if report.has_ended and not report.is_sending and (refusal := self._captures.refusal):
            report.failure.message = self._of_rank(self._scripts[0], refusal)
            report.failure.fatal = True
        del report.stored[:]
        for first, last in stored:
            report.stored.add(first=first, last=last)
        if report != self._reported:
            self._feed.say(AttachRequest(rank=report))
            del report.points[:]
            self._reported.CopyFrom(report)
            self._reported_at = now
