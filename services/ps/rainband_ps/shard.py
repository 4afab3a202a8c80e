"""One shard of one run: the state that the commit log drives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from torch import Tensor

from rainband.errors import RainbandError, SpecError, StateError
from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments, merge
from rainband.tensors.cuts import holdings
from rainband.tensors.layout import Layout, Span
from rainband.v1.node_pb2 import Placement
from rainband.v1.shard_pb2 import Commit, Part
from rainband_ps.centre.publisher import Publisher
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.table import Table
from rainband_ps.centre.weights import Best, Centre, Tensors
from rainband_ps.summing.inbox import Inbox, Staged
from rainband_ps.summing.streamed_means import StreamedMeans

_NEW_BUFFER_BYTES = 1 << 30


class Shard:
    """Not thread-safe, except that each session may write to its own inbox at any time."""

    def __init__(
        self,
        plan: Plan,
        blueprint: Blueprint,
        index: int,
        placement: Placement,
        make_rule: Callable[[Plan, Blueprint, Centre], Rule],
    ) -> None:
        self.layout = Layout(blueprint.parameters)
        self._is_first, count = index == 0, len(placement.addresses)
        buffers = Layout(blueprint.buffers if self._is_first else [])
        numbered = enumerate(blueprint.tables, start=len(blueprint.parameters))
        tables = [Table(spec, number, index, count) for number, spec in numbered]
        span, fragments = holdings(self.layout, plan.mode, count, placement.shares)[index]
        self.centre = Centre(span, buffers.whole, tables, plan.mode.workers_step, fragments)
        self._best = Best(self.centre)
        self.rule = make_rule(plan, blueprint, self.centre)
        self.commit = 0
        self._frozen_bytes = blueprint.frozen_bytes
        self._amendments: dict[int, tuple[Amendments, int]] = {}
        """Of the open round, by first batch."""
        self._inboxes: dict[int, Inbox] = {}
        self.publisher = Publisher(plan.spec, self.centre, self.rule)

    @property
    def means(self) -> StreamedMeans:
        if self.rule.means is None:
            raise SpecError("this run's optimizer is not on the workers")
        return self.rule.means

    def inbox(self, session: int) -> Inbox:
        if session not in self._inboxes:
            raise StateError(f"session {session} is closed")
        return self._inboxes[session]

    def stage(self, session: int, sequence: int, parts: Iterable[Part], is_final: bool) -> None:
        inbox = self.inbox(session)
        if inbox.staged is not None:
            raise SpecError("a push came while the last one was still staged")
        staged = inbox.seal(sequence, parts)
        if not is_final:
            self.rule.check(staged)
        if staged.amendments.untrained and not self._is_first:
            raise SpecError("only shard 0 takes amendments to whole tensors")
        inbox.staged = staged

    def unstage(self, session: int) -> None:
        """Frees the session's inbox for its next push."""
        self.rule.release(session)
        self.inbox(session).staged = None

    def apply(self, commit: Commit) -> None:
        self.commit += 1
        match commit.WhichOneof("kind"):
            case "open":
                self._inboxes[self.commit] = self._new_inbox(self.commit)
            case "close":
                self.unstage(session := commit.close.session)
                del self._inboxes[session]
                self.publisher.close(session)
            case "accept":
                staged = self._staged(accept := commit.accept)
                self.rule.accept(accept, staged)
                if staged.amendments:
                    self._amendments[accept.first_batch] = staged.amendments, accept.samples
            case "update":
                self.publisher.before_update()
                if terms := [self._amendments.pop(batch) for batch in sorted(self._amendments)]:
                    self.settle()
                    self.rule.amend(merge(terms))
                self.rule.update(commit.update)
                self.rule.discard()
                self.centre.publish(commit.update.fragments)
            case "amend":
                self.settle()
                self.publisher.before_update()
                self.centre.amend(self._staged(commit.amend).amendments)
                self.centre.publish()
            case "discard":
                self._amendments.clear()
                self.rule.discard()
            case "seal":
                self.means.seal(commit.seal.next_step, commit.seal.oldest_step)
            case "snapshot":
                self.settle()
                self.publisher.snapshot(self.commit)
            case "forget":
                self.publisher.forget(commit.forget.snapshot)
            case "keep":
                snapshot = commit.keep.snapshot
                self._best.keep(snapshot, self.publisher.snapshots[snapshot])
            case "revert":
                self.settle()
                self.publisher.before_update()
                self._best.revert()
                self.centre.publish()

    def settle(self, fragments: Sequence[int] = ()) -> None:
        """Before these fragments are read, or else any weights: an update may be under way."""
        if self.rule.under_way(fragments):
            self.publisher.before_update()
            self.rule.finish(fragments)
            self.centre.round_weights(fragments)

    def state(self, save: Commit.Save) -> Tensors:
        """All that a checkpoint needs, in tensors that no later commit will change."""
        self.settle()
        tensors = self.centre.state(save.weights_only)
        tensors |= {} if save.weights_only else self.rule.state()
        if not save.is_last:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return tensors | ({} if save.weights_only else self._best.state())

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.centre.load(tensors)
        self.rule.load(tensors)
        self._best.load(tensors)

    def _new_inbox(self, session: int) -> Inbox:
        forward = partial(self.rule.means.arrived, session) if self.rule.means else None
        return Inbox(self.layout.whole, self.centre.span, self._span_of, self._limits(), forward)

    def _limits(self) -> dict[str, int]:
        """The parts of a push that have no fixed size, and the most that each can come to."""
        # Edits, and optimizer state that is not element-wise, are at most a few times the model.
        several = 8 * self.layout.size + (1 << 20)
        limits = {wire.AMENDMENTS: several + 2 * self._frozen_bytes + _NEW_BUFFER_BYTES}
        if tables := self.centre.tables:
            rows = sum(t.weights.nbytes + 8 * len(t.weights) + 32 for t in tables)
            return limits | {wire.ROWS: rows}
        return limits | {wire.EXTRAS: several if self._is_first else 0}

    def _span_of(self, part: str) -> Span | None:
        if part == wire.BUFFERS:
            return self.centre.buffer_span
        if not self.rule.takes(part):
            return None
        _, fragment = wire.split_fragment(part)
        return self.centre.span if fragment is None else self.centre.fragments[fragment].span

    def _staged(self, accept: Commit.Accept | Commit.Amend) -> Staged:
        staged = self.inbox(accept.session).staged
        if staged is None or staged.sequence != accept.sequence:
            raise RainbandError(f"push {accept.sequence} was committed but never staged here")
        return staged
