"""Streaming DiLoCo, the worker's half: push a fragment's θ − Θ, train on, and mix in the new Θ.

Douillard et al., "Streaming DiLoCo with overlapping communication", 2025, algorithm 2.

Each lease says which fragments to push at its end, and each push's answer brings the lease after
the next. Pulls have their own streams, so one fragment comes down while another goes up.
"""

import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from rainband.job.plan import Plan
from rainband.spec import Diloco
from rainband.tensors import wire
from rainband.tensors.layout import Span
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.pulls import pull_fragments
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.background import BackgroundExchange, is_refusal
from rainband.trainer.modes.edited import EditedWeights
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb

_ROUNDING = 1e-6


@dataclass
class _Landing:
    """Fragments that have been pushed, and are yet to be mixed with the centre's."""

    carry: pb.Carry
    steps: float = 0.0
    pull: Future[float] | None = None


class DilocoExchange(BackgroundExchange):
    def __init__(self, mode: Diloco, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        super().__init__(plan, replica, stepper)
        self._mode, self._all = mode, range(mode.fragment_count)
        self._change = DeviceFlat(replica.layout.whole, replica.device)
        self._pushed = replica.weights if mode.delay else replica.weights.clone()
        """What is mixed with the centre. An automatic delay depends on the link, and so should cost
        no training: the mix is then of the values as they were pushed, and the rest is kept."""
        if mode.outer_step != "mean":
            self.edited = EditedWeights(replica.parameters, plan.spec, mode.fragment_count)
        self._carry = pb.Carry()
        """Of the lease in hand."""
        self._landings: deque[_Landing] = deque()
        self._unsent: set[int] = set()
        """The fragments that have been trained since their last push."""
        self._began_at = 0.0
        """The lease in hand, as if it had never had to wait."""
        self._model_seconds: dict[str, float] = {}
        """By direction: how long the whole model would take at the latest rate."""

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def start_afresh(self) -> None:
        super().start_afresh()
        self._landings, self._unsent = deque(), set()

    def end_step(self, session: Session | None, is_whole: bool) -> None:
        super().end_step(session, is_whole)
        self._unsent.update(self._all)
        for landing in self._landings:
            landing.steps += self._carry.steps_per_batch * len(self._latest)
        if session:
            self._land(session)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn | pb.Work:
        compute_seconds = time.perf_counter() - self._began_at
        with session.stopwatch.timing("network"):
            last = self._behind.result() if self._behind else pb.Reply()
        if is_refusal(last):
            self._abandon(session)
            self.optimizer_state.reset()
            return session.send_turn(turn, self.destination)
        if turn.want != pb.WANT_WORK:
            self._carry = pb.Carry(fragments=self._all)
        turn.push.CopyFrom(self._push(session))
        turn.push.compute_seconds = compute_seconds
        take = partial(self._take_turn, session, self._carry.fragments)
        outcome = self._hand_on(session, turn, last.work, take)
        if isinstance(outcome, pb.Work):
            self._begin_lease(session, outcome)
        return outcome

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        lease = reply.work.train
        if not lease.HasField("carry"):
            return reply
        if not lease.batches:  # there are none left, and ours must still reach the centre
            self._carry = lease.carry
            turn = pb.Turn(push=self._push(session), want=pb.WANT_WORK)
            return self.finish(session, session.send_turn(turn))
        self._behind = session.in_background(partial(session.turn, pb.Turn(want=pb.WANT_MORE)))
        self._begin_lease(session, reply.work)
        return reply

    def pull(self, session: Session) -> None:
        self._abandon(session)
        super().pull(session)

    def _begin_lease(self, session: Session, work: pb.Work) -> None:
        self._carry, self._began_at = work.train.carry, time.perf_counter()
        self._land(session)

    def _push(self, session: Session) -> pb.Push:
        fragments = self._carry.fragments
        self._land(session, needed=fragments)
        with session.stopwatch.timing("encoding"):
            change = Difference(self.replica.weights, self.centre)
            push = self.send(session, wire.CHANGE, self._change, change, fragments)
            push.edited.extend(self.edited.take(fragments) if self.edited else ())
            for span in self._spans(session, fragments) if not self._mode.delay else ():
                self._pushed.within(span).assign(self.replica.weights.within(span))
        if self._model_seconds:
            push.transfer.round_trip_seconds = session.streams.round_trip_seconds
            push.transfer.model_seconds = max(self._model_seconds.values())
        self._unsent.difference_update(fragments)
        self._landings.append(_Landing(self._carry))
        return push

    def _take_turn(self, session: Session, fragments: Sequence[int], turn: pb.Turn) -> pb.Reply:
        started, turn.lease_ahead = time.perf_counter(), True
        reply = session.turn(turn)
        waited = reply.held_seconds + session.streams.round_trip_seconds
        seconds = time.perf_counter() - started - waited
        self._model_seconds["up"] = max(seconds, 0.0) * self._to_whole(session, fragments)
        return reply

    def _land(self, session: Session, needed: Collection[int] = ()) -> None:
        """Mixes in the fragments that are due, and those that are `needed` for another push."""
        landings = self._landings
        for landing in landings:
            landing.pull = landing.pull or pull_fragments(session, landing.carry, self.destination)
        while landings and (pull := landings[0].pull):
            is_due = any(
                each.steps + _ROUNDING >= each.carry.delay
                or any(fragment in needed for fragment in each.carry.fragments)
                for each in landings
            )
            if not (is_due or (pull.done() and not self._mode.delay)):
                return
            fragments, waiting_since = landings.popleft().carry.fragments, time.perf_counter()
            with session.stopwatch.timing("network"):
                self._model_seconds["down"] = pull.result() * self._to_whole(session, fragments)
            self._began_at += time.perf_counter() - waiting_since
            with session.stopwatch.timing("encoding"):
                self._mix(session, fragments)

    def _mix(self, session: Session, fragments: Sequence[int]) -> None:
        """What compression held back stays in the replica, and so goes with the next push.

        Left with the codec as well, the share of it that the replica keeps would be sent twice.
        """
        self.replica.mend()
        if self.edited:
            self.edited.look()
        self._note_new_weights()
        share, unsent = 1 - self._mode.mix, session.uplink.unsent(wire.CHANGE)
        for span in self._spans(session, fragments):
            own, pushed, centre = (
                flat.within(span).regions
                for flat in (self.replica.weights, self._pushed, self.centre)
            )
            for values, before, target in zip(own, pushed, centre, strict=True):
                values.add_(target - before, alpha=share)
            for values, rest in zip(
                own, unsent.within(span).regions if unsent else (), strict=False
            ):
                values.add_(rest, alpha=share)
                rest.zero_()
        if self.edited:
            self.edited.rebase()

    def _to_whole(self, session: Session, fragments: Sequence[int]) -> float:
        """From their time to the model's, were all like the largest, for which a round must do."""
        sizes = [sum(span.size for span in spans) for spans in session.streams.fragment_spans]
        sent = sum(sizes[fragment] for fragment in fragments)
        return len(sizes) * max(sizes) / sent if sent else len(sizes)

    def _spans(self, session: Session, fragments: Sequence[int]) -> list[Span]:
        return [span for fragment in fragments for span in session.streams.fragment_spans[fragment]]

    def _abandon(self, session: Session) -> None:
        """Drops all that the replica has, for it to become the centre again."""
        while self._landings:
            if pull := self._landings.popleft().pull:
                pull.result()
        if unsent := session.uplink.unsent(wire.CHANGE):
            unsent.raw.zero_()
        self.results, self.amendments, self._unsent = [], None, set()
        self._has_trained, self._behind = False, None
