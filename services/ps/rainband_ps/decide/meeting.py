"""Shard 0's view of a torchrun script: which collectives its ranks have called, and which are over.

A collective is *settled* once each of its ranks holds its result, and no rank uses one before.
So when the ranks meet again after a fault, a result that any of them lacks has been used by none,
and all can give their inputs again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from rainband.text import duration, listed
from rainband.v1 import shard_pb2 as pb

DEADLOCK_SECONDS = 10.0
"""For which all ranks must have waited for each other, since another thread may yet call."""
REMARKABLE_SECONDS = 10.0


class _Call(NamedTuple):
    collective: pb.Collective
    at: float


@dataclass
class _Channel:
    name: str
    ranks: tuple[int, ...]
    settled: int = 0
    held: Counter[int] = field(default_factory=Counter)
    calls: defaultdict[int, dict[int, _Call]] = field(default_factory=lambda: defaultdict(dict))
    """Of those that are not settled: by their numbers, and then by rank."""

    @property
    def message(self) -> pb.Channel:
        return pb.Channel(name=self.name, ranks=self.ranks, count=self.settled)


class _Wait(NamedTuple):
    rank: int
    call: _Call
    absent: list[int]

    def __str__(self) -> str:
        return f"rank {self.rank} waits for {ranks(self.absent)} in {self.call.collective.call}"


class Meeting:
    def __init__(self, size: int) -> None:
        self._size = size
        self.ended: Set[int] = frozenset()
        """The ranks whose script has."""
        self._met: set[int] = set()
        self._channels: dict[tuple[str, tuple[int, ...]], _Channel] = {}
        self._mismatch = ""

    def absent(self, present: Iterable[int]) -> list[int]:
        return sorted(set(range(self._size)) - set(present) - self.ended)

    def resume(self, claims: Mapping[int, Iterable[pb.Channel]]) -> dict[int, pb.Reply]:
        """With what each rank holds, once none is `absent`. It forgets all that is not settled.

        A rank that ended before it met this server had every result that it needed.
        """
        self._met |= claims.keys()
        for rank, claim in claims.items():
            for held in claim:
                self._channel(held).held[rank] = held.count
        replies = {rank: pb.Reply() for rank in claims}
        for channel in self._channels.values():
            channel.calls.clear()
            channel.settled = min(channel.held[rank] for rank in self._met & {*channel.ranks})
            for rank in claims.keys() & {*channel.ranks}:
                channel.held[rank] = channel.settled
                replies[rank].settled.append(channel.message)
        return replies

    def announce(self, rank: int, collective: pb.Collective, now: float) -> dict[int, pb.Reply]:
        """Gives what to tell each rank, as `hold` does."""
        channel = self._channel(collective.channel)
        calls = channel.calls[collective.channel.count]
        for other, (theirs, _) in calls.items():
            if theirs.signature != collective.signature:
                both = sorted({other: theirs, rank: collective}.items())
                one, two = (f"rank {r} called {each.signature} in {each.call}" for r, each in both)
                self._mismatch = self._mismatch or f"{one}, but {two}"
        calls[rank] = _Call(collective, now)
        return self._settle(channel)

    def hold(self, rank: int, held: pb.Channel) -> dict[int, pb.Reply]:
        channel = self._channel(held)
        channel.held[rank] = max(channel.held[rank], held.count)
        return self._settle(channel)

    def dead_end(self, now: float) -> str:
        """Why the ranks can never go on, if that is so."""
        if self._mismatch:
            return f"the ranks called different collectives: {self._mismatch}"
        stuck: dict[int, _Wait] = {}
        for wait in self._waits():
            if ended := sorted(self.ended & {*wait.absent}):
                return f"{wait}, but the script has ended on {ranks(ended)}"
            if wait.call.collective.is_awaited and now > wait.call.at + DEADLOCK_SECONDS:
                stuck[wait.rank] = wait
        if stuck and not self.absent(stuck):
            waits = listed([str(stuck[rank]) for rank in sorted(stuck)])
            return f"the ranks called different collectives: {waits}"
        return ""

    def timed_out(self, now: float) -> str:
        for wait in self._waits():
            if now > wait.call.at + (timeout := wait.call.collective.timeout_seconds):
                return f"{wait}, and has reached its process group's timeout of {duration(timeout)}"
        return ""

    def reason(self, now: float) -> str:
        return next((str(w) for w in self._waits() if now > w.call.at + REMARKABLE_SECONDS), "")

    def _channel(self, message: pb.Channel) -> _Channel:
        if (key := (message.name, tuple(message.ranks))) not in self._channels:
            self._channels[key] = _Channel(*key)
        return self._channels[key]

    def _settle(self, channel: _Channel) -> dict[int, pb.Reply]:
        calls: dict[int, _Call] = {}
        held = 0 if self._mismatch else min(channel.held[rank] for rank in channel.ranks)
        while channel.settled < held and len(channel.calls[channel.settled]) == len(channel.ranks):
            calls = channel.calls.pop(channel.settled)
            channel.settled += 1
        latest = max((call.at for call in calls.values()), default=0.0)
        return {
            rank: pb.Reply(settled=[channel.message], held_seconds=latest - call.at)
            for rank, call in calls.items()
        }

    def _waits(self) -> Iterator[_Wait]:
        for channel in self._channels.values():
            for calls in channel.calls.values():
                if absent := [rank for rank in channel.ranks if rank not in calls]:
                    yield from (_Wait(rank, call, absent) for rank, call in calls.items())


def ranks(numbers: list[int]) -> str:
    return f"rank{'s' if numbers[1:] else ''} {listed([str(number) for number in numbers])}"
