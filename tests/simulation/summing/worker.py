"""A worker's agent, which starts a trainer for each seat, and that trainer's background uploads."""

from rainband.trainer.seat import Dismissed
from tests.simulation.summing.trainer import Trainer


class Worker:
    is_worker = True

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.frozen_until = 0.0
        self.batch_seconds, self.lanes = world.batch_seconds(), world.lanes()
        self.is_leaving, self.sickness = False, None
        self.assignment = self.trainer = None
        self.ended_seat = 0
        self.life = self._live()

    def obey(self, response):
        self.assignment = work = response.work if response.HasField("work") else None
        if trainer := self.trainer:
            trainer.reassign(work if work and work.seat == trainer.assignment.seat else None)

    @property
    def work(self):
        return self.trainer and self.trainer.assignment

    def hang_up(self):
        if self.trainer and self.trainer.session:
            self.trainer.session.close()

    def _live(self):
        while True:
            yield
            self.world.report_exit(self.name, self.ended_seat)
            if self.is_leaving:
                self.world.see_off(self)
            elif self.assignment and self.assignment.seat != self.ended_seat:
                yield from self._supervise(Trainer(self.world, self, self.assignment))

    def _supervise(self, trainer):
        self.trainer = trainer
        try:
            for _ in trainer.train():
                yield
                if trainer.uploads:
                    self._upload(*trainer.uploads[0])
        except Dismissed:
            trainer.disconnect()
        self.trainer, self.ended_seat = None, trainer.assignment.seat

    def _upload(self, due, session, order, saved):
        world, trainer = self.world, self.trainer
        if due <= world.now and (world.hears(self.name) or trainer.must_leave_at_once):
            trainer.uploads.popleft()
            if not world.store(session, order, saved):
                session.close()
