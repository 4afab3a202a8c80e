"""The worker's agent: attaches to the coordinator, and runs a trainer for each assignment.

It imports neither torch nor the user's code, so it keeps reporting whatever the trainer does.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from rainband.errors import RainbandError
from rainband.job.secrets import Mask
from rainband.node import landlock
from rainband.node.attachment import Attachment
from rainband.node.confining import NO_LANDLOCK, ConfinementFlags
from rainband.node.gpus import only_this_gpu
from rainband.node.head import Head
from rainband.node.machine import describe_node
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.text import encodable
from rainband.v1 import node_pb2 as pb
from rainband.v1.control_pb2 import ROLE_WORKER
from rainband.v1.run_pb2 import Failure
from rainband_worker.agent import folders, secrets
from rainband_worker.agent.output import OutputBuffer
from rainband_worker.agent.process import Spawner, TrainerProcess
from rainband_worker.process.confinement import Confinement
from rainband_worker.process.environment import Environment
from rainband_worker.process.settings import Settings

if TYPE_CHECKING:
    from prometheus_client import Metric

log = structlog.get_logger()

_EXIT_SECONDS = 2.0
"""For a trainer whose seat is gone, and whose work in hand is therefore of no use."""
_POLL_SECONDS = 0.02
_MOST_POINTS = 10_000
"""Of a rank's, while the coordinator is away."""


class Agent:
    def __init__(
        self,
        head: Head,
        security: Security,
        name: str | None,
        device: str,
        work_dir: Path | None,
        confinement: ConfinementFlags,
        installs: bool,
    ) -> None:
        folders.remove_abandoned(work_dir)
        self._spawner = Spawner(device, work_dir)
        self._head, self._security, self._work_dir = head, security, work_dir
        self._node = describe_node(ROLE_WORKER, name)
        self._node.device, self._node.admins_only = device, confinement.admins_only
        self._node.installs = installs
        (self._node.device_id,) = only_this_gpu(device).values()
        if self._node.admins_only:
            log.warning(NO_LANDLOCK)
        self._confinement = confinement
        self._attachment = Attachment(head, security, self._node, self._report, self._obey)
        self._changed = threading.Condition()
        self._assignment: pb.WorkerAssignment | None = None
        self._last_exit: pb.TrainerExit | None = None
        self._news = pb.AttachRequest()
        """The latest from the trainer, to be repeated in each report."""
        self._leaving = False
        self._output, self._label = OutputBuffer(), ""
        self._outcomes = {"left": 0, "failed": 0}
        """How its trainers have ended."""

    @property
    def is_attached(self) -> bool:
        return self._attachment.is_attached

    def metrics(self) -> Iterator["Metric"]:
        """For Prometheus. The agent is not on a step's path, so they count trainers."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        is_busy = self._assignment is not None
        yield GaugeMetricFamily("rainband_worker_busy", "1 while it has a run.", int(is_busy))
        ended = CounterMetricFamily(
            "rainband_worker_trainers", "Those that ended.", labels=["outcome"]
        )
        for outcome, count in self._outcomes.items():
            ended.add_metric([outcome], count)
        yield ended

    def run(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()
        self._attachment.run()

    def leave(self) -> None:
        """Finishes the work in hand, and then makes `run` return."""
        log.info("leaving")
        with self._changed:
            self._leaving = True
            self._changed.notify_all()
        self._attachment.report_now()

    def _report(self, first: bool) -> pb.AttachRequest:
        with self._changed:
            report = pb.AttachRequest(leaving=self._leaving, exit=self._last_exit)
            report.MergeFrom(self._news)
            if self._news.rank.points:
                del self._news.rank.points[:]
        report.MergeFrom(pb.AttachRequest(output=self._output.take()))
        return report

    def _pass_on(self, trainer: TrainerProcess) -> None:
        while trainer.news:
            said = trainer.news.pop(0)
            self._output.mask.hide_in(said.rank.failure)
            with self._changed:
                if (unsent := self._news.rank).points and unsent.seat == said.rank.seat:
                    points = [*unsent.points, *said.rank.points][-_MOST_POINTS:]
                    said.rank.ClearField("points")
                    said.rank.points.extend(points)
                self._news = said
            self._attachment.report_now()

    def _obey(self, response: pb.AttachResponse) -> None:
        with self._changed:
            self._assignment = response.work if response.HasField("work") else None
            self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while seat := self._next_seat():
                log.info("training", run=seat.run_id, seat=seat.seat)
                self._output.mask = Mask(seat.secrets)
                try:
                    outcome = self._train(seat)
                except (RainbandError, OSError) as error:
                    failure = Failure(message=encodable(str(error)), before_training=True)
                    outcome = pb.TrainerExit(failure=failure)
                self._output.mask.hide_in(outcome.failure)
                failed = outcome.HasField("failure") and self._order_for(seat)
                self._outcomes["failed" if failed else "left"] += 1
                if failed:
                    log.warning("trainer failed", run=seat.run_id, reason=outcome.failure.message)
                outcome.run_id, outcome.seat = seat.run_id, seat.seat
                self._output.end_line(self._label)
                with self._changed:
                    self._last_exit = outcome
                    self._news.ClearField("data")
                self._attachment.report_now()
        finally:
            self._spawner.close()
            self._attachment.close()

    def _next_seat(self) -> pb.WorkerAssignment | None:
        with self._changed:
            while not self._leaving:
                if self._assignment and not _same_seat(self._assignment, self._last_exit):
                    return self._assignment
                self._changed.wait()
        return None

    def _order_for(self, seat: pb.WorkerAssignment) -> pb.WorkerAssignment | None:
        """The newest form of this assignment; None once it has been withdrawn."""
        current = self._assignment
        return current if _same_seat(seat, current) else None

    def _train(self, seat: pb.WorkerAssignment) -> pb.TrainerExit:
        def abandoned() -> bool:
            return self._leaving or self._order_for(seat) is None

        security, node = self._security.for_run(seat.credential), self._node
        remote = RunFiles(lambda: self._head.address, security, seat.run_id, abandoned)
        with closing(remote) as files:
            code = files.read("bundle")
        spec, packages = RunSpec.from_json(seat.spec_json), node.packages if node.installs else None
        # An admin's run of a user's code is confined, and must not change the admin's packages.
        environment = Environment.of(spec, f"{seat.owner} {seat.is_trusted}", packages)
        with folders.unpacked(code, self._work_dir) as folder:
            own = [folder.parent]
            if environment and environment.requires:
                environment.packages.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                own.append(environment.packages.parent)
            links = replace(self._security, token=None, token_file=None)
            confinement = self._confinement_of(seat, own)
            settings = Settings(node.name, node.device, links, folder, confinement, environment)
            if environment and not environment.is_ready:
                outcome = self._run(replace(settings, installs=True), seat)
                if not environment.is_ready:
                    return outcome
            return self._run(settings, seat)

    def _run(self, settings: Settings, seat: pb.WorkerAssignment) -> pb.TrainerExit:
        if not self._spawner.is_alive:
            self._spawner.close()
            self._spawner = Spawner(self._node.device, self._work_dir)
        on_output, self._label = partial(self._on_output, seat), ""
        with closing(TrainerProcess(self._spawner, on_output)) as trainer:
            trainer.send(settings.to_json().encode())
            return self._supervise(trainer, seat)

    def _confinement_of(self, seat: pb.WorkerAssignment, own: list[Path]) -> Confinement | None:
        flags = self._confinement
        if seat.is_trusted or (flags.allow_unconfined and not landlock.version()):
            return None
        return secrets.confinement_for(own, self._security, flags.hide or ())

    def _supervise(self, trainer: TrainerProcess, seat: pb.WorkerAssignment) -> pb.TrainerExit:
        passed_on = None
        wanted_at = time.monotonic()
        while (outcome := trainer.poll(_POLL_SECONDS)) is None:
            self._pass_on(trainer)
            order = self._order_for(seat)
            if (
                trainer.pid is not None
                and (news := (order, self._leaving, self._head.address)) != passed_on
            ):
                passed_on = news
                trainer.send(_for_trainer(seat, *news).SerializeToString())
            if order is not None:
                wanted_at = time.monotonic()
            elif time.monotonic() - wanted_at > _EXIT_SECONDS:
                trainer.interrupt()
        self._pass_on(trainer)
        return outcome

    def _on_output(self, seat: pb.WorkerAssignment, data: bytes) -> None:
        order = self._order_for(seat)
        if order and order.HasField("rank") and not order.devices:  # a group labels its own
            self._label = f"[rank{order.rank.number}] "
        if self._output.write(seat.run_id, data, self._label):
            self._attachment.report_now()


def _same_seat(
    one: pb.WorkerAssignment, other: pb.WorkerAssignment | pb.TrainerExit | None
) -> bool:
    return other is not None and (one.run_id, one.seat) == (other.run_id, other.seat)


def _for_trainer(
    seat: pb.WorkerAssignment,
    order: pb.WorkerAssignment | None,
    leaving: bool,
    coordinator: Address,
) -> pb.WorkerAssignment:
    message = pb.WorkerAssignment()
    message.CopyFrom(order or seat)
    message.coordinator = str(coordinator)
    message.secrets.clear()
    message.secrets.update(seat.secrets)  # a trainer keeps those that it began with
    if order is None:
        message.ClearField("placement")
    message.at_once = leaving or order is None
    message.leave |= message.at_once
    return message
