"""`run.files`: a folder on every worker, of which the coordinator keeps the lead's.

What the coordinator is slow to take goes to shard 0 as well. Every version of a file carries its
history, so it does not matter by which way, how often or in which order the versions arrive.
"""

import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rainband.errors import LimitError, RainbandError, StateError, UnreachableError
from rainband.job import returned
from rainband.job.returned import Change, History, Listing, ReturnedFile, includes
from rainband.node.run_files import RunFiles
from rainband.trainer.files import reading
from rainband.trainer.files.folder import Folder, Version
from rainband.trainer.files.project import ProjectFolder
from rainband.trainer.files.reading import Stamp
from rainband.trainer.files.relay import Relay

_WAIT_SECONDS = 1.0
_SCANNING_SHARE, _WAITING_SHARE = 0.01, 0.1
"""Of the trainer's time, in the long run."""
_BURST_SECONDS = 60.0
_RETRY_SECONDS = 30.0
_FLUSH_PASSES = 5
_CONTACT_SECONDS = 5.0
"""A new lead waits this long for the coordinator, and then begins without the stored files."""
_SMALL_BYTES, _STALLED_SECONDS = 8_000_000, 2.0
"""A larger file goes to shard 0 only once the way to the coordinator has stalled, so that it does
not cross a link twice that is merely slow."""


class ReturnedFiles:
    """For one thread to call. A file that cannot travel gets a printed line, and nothing raises."""

    def __init__(
        self, folder: Path, remote: RunFiles, relay: Relay, project: ProjectFolder | None = None
    ) -> None:
        self._folder, self._remote, self._relay = Folder(folder, project), remote, relay
        self.path = self._folder.path
        self._is_lead = False
        self._is_behind = False
        """It has become the lead, and has yet to fetch what is stored."""
        self._has_given_up = False
        """On the coordinator."""
        self._stored = Listing()
        """What the coordinator has, as far as we know."""
        self._histories: dict[str, History] = {}
        """Of those."""
        self._sent: dict[str, Version] = {}
        self._relayed: dict[str, tuple[int, Version]] = {}
        """Each with the generation whose shard 0 got it."""
        self._refused: dict[str, tuple[Stamp | None, float]] = {}
        """Until when each is not tried again, unless it changes."""
        self._sender, self._relayer = _Task(), _Task()
        self._moved_at = -math.inf
        """When bytes last left for the coordinator."""
        self._rested_at = -math.inf
        """When the time that `send` has taken will have been made up for."""

    def take_over(self) -> None:
        """This trainer has become the lead. Fetches what the leads before it have written."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._folder.scan(deletions_count=False)
        self._is_lead = self._is_behind = True
        # Shard 0 first: it lets go of a file only once the coordinator has it.
        with suppress(RainbandError):
            for change in self._relay.held():
                with self._reporting(change.name):
                    self._adopt(change)
        if self._remote.is_reachable(_CONTACT_SECONDS) and self._sender.wait(_CONTACT_SECONDS):
            self._catch_up(self._remote.impatient())

    def step_down(self) -> None:
        self._is_lead = False

    def await_stored(self) -> None:
        """Returns once the stored files are here, or the coordinator has been given up on."""
        if self._is_lead and self._is_behind:
            self._relay_the_rest()
            self._catch_up(self._remote)

    def send(self) -> None:
        """Starts on what has changed, and waits a little, so that small files are safe."""
        start = time.monotonic()
        if not self._is_lead or start < self._rested_at - _BURST_SECONDS:
            return
        self._folder.scan()
        scanned = time.monotonic()
        if self._is_behind and self._sender.is_idle and self._remote.is_reachable(_WAIT_SECONDS):
            self._catch_up(self._remote.impatient())
        if self._is_behind and self._sender.is_idle:
            self._sender.start(self._await_coordinator)
        elif self._sender.is_idle and (changes := self._unsent()):
            self._sender.start(partial(self._pass_on, changes))
            self._sender.wait(_WAIT_SECONDS)
        if not self._sender.is_idle and self._relayer.is_idle and (changes := self._unrelayed()):
            self._relayer.start(partial(self._pass_to_relay, changes))
            self._relayer.wait(_WAIT_SECONDS)
        cost = (scanned - start) / _SCANNING_SHARE + (time.monotonic() - scanned) / _WAITING_SHARE
        self._rested_at = max(self._rested_at, start) + cost

    def flush(self) -> None:
        """Returns once the coordinator has everything, or has been given up on and shard 0 has."""
        self.await_stored()
        self._await_sender()
        self._refused.clear()
        if not self._is_lead:
            return
        for _ in range(_FLUSH_PASSES):
            self._folder.scan()
            if self._has_given_up or not (changes := self._unsent()):
                break
            self._sender.start(partial(self._pass_on, changes))
            self._await_sender()
        else:
            self._folder.scan()
            for name in (name for name in self._unsent() if not self._is_kept(name)):
                self._folder.refuse(name, "it was still being written")
        if self._has_given_up:
            self._relay_the_rest()

    def _await_sender(self) -> None:
        while not self._sender.wait(_WAIT_SECONDS):
            self._relay_the_rest()

    def _await_coordinator(self) -> None:
        with suppress(RainbandError):
            self._remote.list_returned()

    def _adopt(self, change: Change) -> None:
        name, data = change.name, change.data
        if data is None:
            self._folder.merge_deletion(name, change.history, self._is_kept(name))
        else:
            theirs = ReturnedFile(name, len(data), hashlib.sha256(data).hexdigest())
            write = partial(Path.write_bytes, data=data)
            self._folder.merge(theirs, change.history, write, self._is_kept(name))

    def _catch_up(self, remote: RunFiles) -> None:
        """It stays behind if the coordinator is lost meanwhile."""
        self._sender.wait()
        self._folder.scan()
        kept = set(filter(self._is_kept, self._stored))
        with suppress(UnreachableError):
            with self._reporting("."):
                listed = remote.list_returned()
                self._stored = Listing(file for file, _ in listed)
                self._histories = {file.name: history for file, history in listed}
                for name in kept - self._stored.keys():
                    self._folder.forget(name)
                for file, history in listed:
                    with self._reporting(file.name):
                        fetch = partial(remote.fetch_returned, file.name)
                        self._folder.merge(file, history, fetch, file.name in kept)
            self._is_behind = False

    def _is_kept(self, name: str) -> bool:
        """Whether our file is the stored one, and shard 0 has no later version to put over that."""
        stored, ours = self._stored.get(name), self._folder.versions.get(name)
        history, relayed = self._histories.get(name, {}), self._relayed.get(name)
        if not (stored and ours and includes(ours.history, history)):
            return False
        is_outdated = relayed and not includes(history, relayed[1].history)
        return not is_outdated and self._folder.holds(stored)

    def _unsent(self) -> dict[str, Version]:
        versions, now = self._folder.versions, time.monotonic()
        changes = {
            name: each for name, each in versions.items() if self._sent.get(name) is not each
        }
        for name in [name for name in versions.keys() - changes.keys() if not versions[name].stamp]:
            del versions[name], self._sent[name]  # a run may delete a file at every step
            self._relayed.pop(name, None)
        for name, (stamp, until) in self._refused.copy().items():
            if name in changes and changes[name].stamp == stamp and now < until:
                del changes[name]
        return changes

    def _pass_on(self, changes: dict[str, Version]) -> None:
        def turn(name: str) -> tuple[int, int]:
            # An old file goes only after its successor has come, unless that needs its room.
            if (stamp := changes[name].stamp) is None:
                return 1, 0
            return 2 if self._stored.refusal(name, stamp.size) else 0, stamp.size

        for name in sorted(changes, key=turn):
            version = changes[name]
            try:
                if version.stamp is None:
                    self._remote.remove_returned(name, version.history)
                    self._stored.discard(name)
                    self._histories.pop(name, None)
                elif not self._is_kept(name):
                    self._upload(name, version.stamp, version.history)
                self._sent[name] = version
            except (FileNotFoundError, StateError):
                pass  # it has changed meanwhile, as the next scan will show
            except UnreachableError:  # this trainer is leaving, and waits for it no longer
                self._has_given_up = True
                return
            except (OSError, RainbandError) as error:
                self._folder.say(name, "is not sent back", error)
                self._refused[name] = version.stamp, time.monotonic() + _RETRY_SECONDS

    def _upload(self, name: str, stamp: Stamp, history: History) -> None:
        if refusal := self._stored.refusal(name, stamp.size):
            raise LimitError(refusal)
        furthest = 0

        def pieces() -> Iterator[bytes | str]:
            nonlocal furthest
            with suppress(OSError, ValueError):  # the latter once a refusal has closed the file
                for count, piece in enumerate(reading.pieces(file, stamp, self._stored.get(name))):
                    if count >= furthest:  # what a failed try reads again is no progress
                        furthest, self._moved_at = count + 1, time.monotonic()
                    yield piece

        with self._folder.locate(name).open("rb") as file:
            stored = self._remote.put_returned(name, stamp.size, history, pieces)
        if stored:
            self._stored.add(stored[0])
            self._histories[name] = stored[1]

    def _unrelayed(self) -> dict[str, Version]:
        is_stalled = self._has_given_up or time.monotonic() > self._moved_at + _STALLED_SECONDS
        largest = math.inf if is_stalled else _SMALL_BYTES
        generation = self._relay.generation
        return {
            name: version
            for name, version in self._unsent().items()
            if version.size <= largest and self._relayed.get(name) != (generation, version)
        }

    def _relay_the_rest(self) -> None:
        self._relayer.wait()
        if self._is_lead:
            self._folder.scan()
        if changes := self._unrelayed():
            self._pass_to_relay(changes)

    def _pass_to_relay(self, changes: dict[str, Version]) -> None:
        generation, names = self._relay.generation, sorted(changes, key=lambda n: changes[n].size)
        for name in names:
            version = changes[name]
            try:
                if version.stamp is None:
                    self._hold(generation, name, version, None)
                elif not (returned.name_fault(name) or self._is_kept(name)):
                    self._hold(generation, name, version, self._read(name, version.stamp))
            except LimitError as error:
                self._relayed[name] = generation, version
                self._folder.say(name, "is only on this worker until the coordinator has it", error)
            except (OSError, StateError):
                pass  # it has changed meanwhile, or the generation has
            except RainbandError:
                return

    def _hold(self, generation: int, name: str, version: Version, data: bytes | None) -> None:
        self._relay.hold(Change(name, version.history, data))
        self._relayed[name] = generation, version

    def _read(self, name: str, stamp: Stamp) -> bytes:
        if stamp.size > returned.MAX_RELAYED_BYTES:
            raise LimitError(f"it is over {returned.MAX_RELAYED_BYTES / 1e6:g} MB")
        with self._folder.locate(name).open("rb") as file:
            pieces = list(reading.pieces(file, stamp, self._stored.get(name)))
        if not (pieces and isinstance(pieces[-1], str)):
            raise StateError("it has changed")
        return b"".join(piece for piece in pieces if isinstance(piece, bytes))

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnreachableError:
            raise
        except (OSError, RainbandError) as error:
            self._folder.say(name, "was not fetched", error)


class _Task:
    """One thing at a time, in the background."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._thread and self._thread.is_alive())

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> bool:
        if self._thread:
            self._thread.join(seconds)
        return self.is_idle
