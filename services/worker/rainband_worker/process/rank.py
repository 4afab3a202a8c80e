"""The trainer of a torchrun script's rank. It restores the run's files, starts the script, and
tells the coordinator of its steps, its files and its end."""

import signal
import time
from contextlib import closing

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


def serve_rank(settings: Settings, feed: AssignmentFeed, script: ScriptProcess) -> Failure | None:
    """Gives what the script has failed with. After any other end, it waits to be dismissed."""
    feed.wait(lambda now: now.HasField("rank") and now.HasField("placement"))
    assignment, folder = feed.current, RankFolder(settings.folder)
    security = settings.security.for_run(assignment.credential)
    remote = RunFiles(
        settings.coordinator, security, assignment.run_id, lambda: feed.must_leave_at_once
    )
    with closing(remote):
        stored = folder.restore(remote)
        if feed.leaving:
            raise Dismissed
        script.start(assignment, stored)
        failure = _Rank(feed, script, Captures(folder, remote, assignment.rank)).see_through()
    if failure is None:
        feed.wait(lambda _: False)
    return failure


class _Rank:
    def __init__(self, feed: AssignmentFeed, script: ScriptProcess, captures: Captures) -> None:
        self._feed, self._script, self._captures = feed, script, captures
        self._report = RankReport(run_id=feed.current.run_id, seat=feed.current.seat)
        self._reported, self._reported_at = RankReport(), 0.0
        self._told: WorkerAssignment | None = None
        self._logged: dict[str, float] = {}
        """Since the latest step."""
        self._first_step_at = 0.0
        self._kill_at: float | None = None
        """Set once the script has been sent SIGTERM."""
        self._is_exiting = False

    def see_through(self) -> Failure | None:
        script, captures, report = self._script, self._captures, self._report
        code = None
        while code is None:
            code = script.exit_code()
            for news in script.news(_POLL_SECONDS if code is None else 0):
                self._hear(news)
            if code is None:
                self._pass_on_orders()
                self._say()
        was_ended = self._kill_at is not None
        if code and not (was_ended or report.HasField("failure")):
            report.failure.message = death_of("the script", code)
        self._close_points()
        report.has_ended = not (code or was_ended)
        captures.take_last(not code or (was_ended and self._is_exiting), was_ended)
        self._say(at_once=True)  # the other ranks may be waiting to hear of its end
        while captures.state()[1]:
            self._say()
            time.sleep(_POLL_SECONDS)
        self._say(at_once=True)
        return report.failure if report.HasField("failure") else None

    def _hear(self, news: News) -> None:
        captures, report = self._captures, self._report
        match news:
            case Stepped(time_ns, began_at):
                if not captures.steps:
                    report.began_at = captures.began_at = began_at
                    self._first_step_at = time.monotonic()
                self._close_points()
                captures.note_step(time_ns)
                report.steps, report.seconds = (
                    captures.steps,
                    time.monotonic() - self._first_step_at,
                )
                if captures.steps == captures.next_step:
                    captures.take()
                    self._script.let_go(captures.next_step)
            case Logged(values):
                self._logged |= values
                report.logged.update(values)
            case Raised(_, is_exit) if self._kill_at is not None:
                self._is_exiting = is_exit
            case Raised(failure, _):
                report.failure.ParseFromString(failure)
                self._say(at_once=True)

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
            self._script.tell(assignment)
        if not self._feed.leaving or self._report.HasField("failure"):
            return
        if self._kill_at is None:
            self._kill_at = now + GRACE_SECONDS
            self._script.signal(signal.SIGTERM)
        if now > self._kill_at:
            self._script.signal(signal.SIGKILL)

    def _say(self, at_once: bool = False) -> None:
        report, now = self._report, time.monotonic()
        if not at_once and now < self._reported_at + _REPORT_SECONDS:
            return
        stored, report.is_sending = self._captures.state()
        report.has_ended &= not self._captures.has_given_up
        if report.has_ended and not report.is_sending and (refusal := self._captures.refusal):
            report.failure.message, report.failure.fatal = refusal, True
        del report.stored[:]
        for first, last in stored:
            report.stored.add(first=first, last=last)
        if report != self._reported:
            self._feed.say(AttachRequest(rank=report))
            del report.points[:]
            self._reported.CopyFrom(report)
            self._reported_at = now
