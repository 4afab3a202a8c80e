"""The step that is being computed: whose pushes have counted in it, until it is sealed."""

from rainband.rpc.decode import encode_point
from rainband.tensors.pushes import union_of_masks
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.on_workers.copies import Copies
from rainband_ps.decide.on_workers.step_log import AloneStep, StepLog
from rainband_ps.decide.pushes import SETTLING
from rainband_ps.decide.run import Run
from rainband_ps.decide.whole_rounds import WholeRounds


class OpenStep:
    def __init__(self, run: Run, rounds: WholeRounds, steps: StepLog, copies: Copies) -> None:
        self._run, self._rounds, self._steps, self._copies = run, rounds, steps, copies
        self._masks: set[bytes] = set()
        """Of the pushes that have any weight."""
        self._pushers: set[int] = set()
        """By seat."""
        self._effects: dict[int, bytes] = {}

    def add(self, seat: int, push: pb.Push, verdict: pb.Verdict.ValueType) -> None:
        if verdict in SETTLING:
            self._effects |= {each.batch: each.effects for each in push.batches if each.effects}
        if verdict == pb.VERDICT_SKIPPED:
            self._masks.clear()
        elif verdict == pb.VERDICT_ACCEPTED:
            self._pushers.add(seat)
            if any(result.weight for result in push.batches):
                self._masks.add(push.mask)
            if push.is_alone:
                self._steps.alone = AloneStep(self._steps.next, seat)
                self._copies.leave_behind(seat)

    def redo_without(self, seat: int) -> None:
        if seat in self._pushers:
            self._rounds.redo_round()
            self._masks, self._pushers, self._effects = set(), set(), {}

    def seal(self, newcomers_step: int | None) -> None:
        """Keeps the step for the workers to apply, and tells the shards that its mean is final."""
        run, steps, masks, effects = self._run, self._steps, self._masks, self._effects
        self._masks, self._pushers, self._effects = set(), set(), {}
        run.tally.position.generation = steps.generation
        point = run.tally.latest if masks else None
        step = pb.SealedStep(
            position_json=run.position().to_json(),
            has_gradient=bool(masks),
            mask=union_of_masks(masks),
            point=encode_point(point) if point else None,
            groups_json=self._rounds.groups_json if masks else "",
            is_alone=steps.alone is not None and steps.alone.step == steps.next,
            effects=effects,
        )
        steps.add(step, self._copies.needed_from(newcomers_step))
        run.log.emit(steps.seal_commit())
