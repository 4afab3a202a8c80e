"""A group as one replica. Each of its steps has a batch for every process, and their mean gradient.

The head's model is the replica. The followers take the same steps, and so need its weights only
when an exchange with the servers has changed them. They get those with their batch, and only then
run the loop's code ahead of that batch, whose effects the head's model has had already.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rainband.job.plan import Plan
from rainband.tensors.flat import Flat, bytes_of, tensor_of
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.device.device import Number
from rainband.trainer.group.follower import Head
from rainband.trainer.group.push import GroupPush
from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Order
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.centre import ReplicaExchange
from rainband.trainer.optim.groups import read_values, write_value
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb


class _Blank:
    """Stands for a tensor that is about to be broadcast."""

    def __init__(self, like: Tensor) -> None:
        self.shape, self.dtype = like.shape, like.dtype


class _Step(NamedTuple):
    number: int
    counts: bool
    """Or else the follower computes the head's batch, since the lease has too few."""
    buffers: bytes
    values: list[GroupValues]
    """Of the optimizers' groups."""
    has_weights: bool
    rest: Any
    """Once the head's optimizer has been given another state: that, and its untrained tensors."""


class ReplicaTeam:
    """`centre.Team` documents the methods. The exchange of each process has one."""

    def __init__(
        self, plan: Plan, replica: Replica, stepper: Stepper, collectives: Collectives
    ) -> None:
        self._plan, self._replica, self._stepper = plan, replica, stepper
        self._collectives, self._crew = collectives, collectives.crew
        self._group = GroupPush(plan, replica, collectives)
        self.has_new_weights = self.is_dealt = False
        self._revision, self._counts = -1, True

    def deal(self, batch: int, lease: pb.Work.Train, revision: int) -> None:
        replica, followers = self._replica, self._crew.idle()
        size, rest = len(followers) + 1, self._rest() if revision != self._revision else None
        batches = [batch, *lease.batches[: size - 1]]
        later = [*lease.batches[size - 1 :], *lease.upcoming]
        del lease.batches[: size - 1]
        has_weights, values = self.has_new_weights or bool(rest), read_values(self._groups())
        buffers = bytes(bytes_of(replica.buffers.gather().raw))
        blanks = tree_map_only(Tensor, lambda t: _Blank(t) if self._travels(t) else t, rest)
        for number, follower in enumerate(followers, 1):
            counts = number < len(batches)
            train = pb.Work.Train(
                batches=[batches[number if counts else 0]],
                upcoming=later[number::size][: self._plan.spec.prefetch],
                rate_drops=lease.rate_drops,
            )
            step = _Step(self._plan.step_of(batch), counts, buffers, values, has_weights, blanks)
            self._crew.answer(follower, Order(pb.Reply(work=pb.Work(train=train)), step))
        if has_weights:
            replica.mend()
            tensors = [each.contiguous() for each in tree_leaves(rest) if self._travels(each)]
            self._collectives.share(replica.weights.raw, *tensors)
        self.has_new_weights, self._revision = False, revision
        self._open()

    def follow(self, step: _Step) -> None:
        replica, device = self._replica, self._replica.device.torch
        if step.has_weights:
            tensors: list[Tensor] = []

            def room(blank: _Blank) -> Tensor:
                tensors.append(torch.empty(blank.shape, dtype=blank.dtype, device=device))
                return tensors[-1]

            rest = tree_map_only(_Blank, room, step.rest)
            replica.mend()
            self._collectives.share(replica.weights.raw, *tensors)
            if rest:
                self._take_rest(rest)
        self._take_buffers(step)
        self._counts = step.counts
        self._open()
        if step.has_weights:  # until the sum, that flat has nothing else to hold
            self._group.kept().assign(replica.weights)

    def fall_in(self, step: _Step) -> None:
        """At a follower's batch: undoes what the loop's code has done twice since `follow`."""
        if step.has_weights:
            self._replica.mend()
            self._replica.weights.assign(self._group.kept())
        self._take_buffers(step)
        for group, values in zip(self._groups(), step.values, strict=True):
            for key, value in values.items():
                write_value(group, key, value)

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        if self._counts and is_final:  # other code may want this batch's own gradient
            self._group.expect_backward(session, 0, weight, is_final)

    def give_up_backward(self) -> None:
        self._group.forget_backward()

    def absorb(self, result: Result) -> list[Result]:
        group, replica = self._group, self._replica
        group.absorb(result, is_last=True)
        group.add_up(is_void=not self._counts)
        results, mask, self.is_dealt = group.results, group.mask, False
        group.common_buffers.assign(replica.buffers.gather())
        group.close()
        pairs = zip(replica.parameters, replica.views(group.kept()), strict=True)
        for index, (parameter, mean) in enumerate(pairs):
            parameter.grad = mean if not mask or mask[index] else None
        return results

    def abandon(self) -> None:
        """The followers may take a step that the head does not."""
        self._group.close()
        self.is_dealt, self._revision = False, -1

    def _open(self) -> None:
        self._replica.clear_gradients()
        self._group.open(is_for_all=True)
        self.is_dealt = True

    def _groups(self) -> list[dict[str, Any]]:
        return self._stepper.solver.groups

    def _take_buffers(self, step: _Step) -> None:
        if step.buffers:
            buffers, device = self._replica.buffers, self._replica.device.torch
            buffers.load(Flat(buffers.span, tensor_of(step.buffers).to(device)))

    def _travels(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self._replica.device.torch.type

    def _untrained(self) -> dict[str, Tensor]:
        replica = self._replica
        trained = set(map(id, replica.parameters))
        tensors = replica.module.state_dict(keep_vars=True).items()
        return {name: tensor.data for name, tensor in tensors if id(tensor) not in trained}

    def _rest(self) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self._stepper.solver.optimizers]
        kept = self._replica.kept.encode() if self._revision < 0 else None
        return {"optimizers": states, "untrained": self._untrained(), "kept": kept}

    def _take_rest(self, rest: Mapping[str, Any]) -> None:
        optimizers = self._stepper.solver.optimizers
        for optimizer, state in zip(optimizers, rest["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        for name, own in self._untrained().items():
            if name in rest["untrained"] and own.shape == rest["untrained"][name].shape:
                own.copy_(rest["untrained"][name])
        if rest["kept"] is not None:
            self._replica.kept.decode(rest["kept"])


class ReplicaFollower(ReplicaExchange):
    """In every replica mode. It pushes nothing, and its lease is always one batch."""

    _step: _Step

    def __init__(self, plan: Plan, replica: Replica, stepper: Stepper, team: ReplicaTeam) -> None:
        super().__init__(plan, replica, stepper, centre=None)
        self.team = self._team = team

    def ask(self, session: Session, turn: pb.Turn) -> SentTurn:
        return session.send_turn(turn)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn:
        self.results = []
        return session.send_turn(turn)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply, head = session.finish_turn(sent), session.shard_0
        assert isinstance(head, Head)
        self._step = head.detail
        self._team.follow(self._step)
        return reply

    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        return self._step.number, lease.rate_drops

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        self._team.fall_in(self._step)

    @property
    def has_results(self) -> bool:
        """So that no hook is told of an exchange."""
        return True

    @property
    def has_unsent(self) -> bool:
        return False
