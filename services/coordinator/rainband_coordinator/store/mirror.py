"""A mirror's files. They lie as in the state folder, beside a signpost that says whose they are.

New files go first, then the database, and only then are the files removed that it no longer needs.
So the mirror is whole at every moment.
"""

import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, ValidationError

from rainband import stores
from rainband.disk.writing import write_atomically
from rainband.errors import StateError
from rainband.hosting.restoring import SEALED_KEY, SIGNPOST, restored_from
from rainband.node.head import Signpost
from rainband_coordinator.decide.records import Record
from rainband_coordinator.store.snapshot import Snapshot, Stamps, stamps_in
from rainband_coordinator.store.state_folder import DATABASE, FOLDERS

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_NOTE = "mirror.json"
_SIGNED_SECONDS = 7 * 86_400 - 60
"""S3 and GCS allow a week."""


class Note(Record):
    """What the state folder remembers of its mirror."""

    head: str
    url: str = ""
    sent: Stamps = Field(default_factory=dict)
    predecessor: str = ""
    predecessors_url: str = ""
    """Where the nodes of the head that this one was restored from are looking."""

    @classmethod
    def read(cls, state: Path) -> "Note":
        with suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json((state / _NOTE).read_bytes())
        return cls(head=secrets.token_hex(8))

    @classmethod
    def of_successor(cls, state: Path) -> "Note":
        """For a folder that is a fresh copy of a mirror."""
        url = restored_from(state)
        return cls(
            head=secrets.token_hex(8),
            url=url,
            sent=stamps_in(state, SEALED_KEY),
            predecessor=Signpost.parse((state / SIGNPOST).read_bytes()).head,
            predecessors_url=url,
        )

    def write(self, state: Path) -> None:
        write_atomically(state / _NOTE, [self.model_dump_json().encode()], 0o600)


class MirrorFolder:
    """Every method waits for the store, and no two may overlap."""

    def __init__(self, url: str, state: Path, address: str) -> None:
        self.url, self._state, self._note = url, state, Note.read(state)
        if self._note.url != url:
            self._note.url, self._note.sent = url, {}
        if SEALED_KEY in self._note.sent:  # the token may have changed since
            self._note.sent[SEALED_KEY] = ""
        self._signpost = Signpost(self._note.head, address)
        self._is_listed = False

    @property
    def sent(self) -> Stamps:
        return self._note.sent

    def claim(self) -> None:
        """Raises rather than write over another's files."""
        note = self._note
        if note.predecessors_url not in ("", self.url):
            self._post(note.predecessors_url, must_exist=True)
        is_new = self._post(self.url)
        note.predecessors_url = ""
        if is_new or not self._is_listed:
            store, root = stores.locate(self.url)
            with stores.reaching(self.url, "list"):
                there = set(stores.names_under(store, root)) - {SIGNPOST, DATABASE}
            ours = (name for name in there if name in note.sent or name.split("/")[0] in FOLDERS)
            note.sent, self._is_listed = {name: note.sent.get(name, "") for name in ours}, True

    def update(self, snapshot: Snapshot) -> float:
        """Gives the seconds that the database took."""
        store, root = stores.locate(self.url)
        sent, before = self._note.sent, dict(self._note.sent)
        news = [name for name, stamp in snapshot.stamps.items() if sent.get(name) != stamp]
        with stores.reaching(self.url, "write"):
            # A manifest or a receipt goes after the files that it names.
            for name in sorted(news, key=lambda name: (name.endswith(".json"), name)):
                stores.put(store, snapshot.root / name, f"{root}/{name}")
                sent[name] = snapshot.stamps[name]
            started = time.monotonic()
            self._post(self.url)  # that may have taken long enough for a successor to start
            stores.put(store, snapshot.root / DATABASE, f"{root}/{DATABASE}")
            seconds = time.monotonic() - started
            for name in sorted(sent.keys() - snapshot.stamps.keys()):
                with suppress(FileNotFoundError):
                    store.rm_file(f"{root}/{name}")
                del sent[name]
        if sent != before:
            self._note.write(self._state)
        return seconds

    def signposts(self) -> list[str]:
        """A signed URL, where the store has those, needs no package and no credentials."""
        store, root = stores.locate(self.url)
        plain = f"{stores.shown(self.url)}/{SIGNPOST}"
        with suppress(Exception):  # each store has its own reasons why it cannot
            return [store.sign(f"{root}/{SIGNPOST}", expiration=_SIGNED_SECONDS), plain]
        return [plain]

    def _post(self, url: str, must_exist: bool = False) -> bool:
        """True if there was no signpost."""
        store, root = stores.locate(url)
        with stores.reaching(url, "write"):
            found = _read_signpost(store, root)
            if found and found.head not in (self._note.head, self._note.predecessor):
                raise StateError(
                    f"it is the mirror of another head, at {found.address}; start from it with "
                    "--restore, or give --mirror an empty folder"
                )
            if not found and must_exist:
                return True
            if not (found or self._note.sent) and stores.names_under(store, root):
                raise StateError("it holds other files; give --mirror an empty folder")
            if found != self._signpost:
                self._note.write(self._state)  # first, or a restart would not know the signpost
                write_atomically(
                    draft := self._state / "incoming" / SIGNPOST, [self._signpost.data]
                )
                stores.put(store, draft, f"{root}/{SIGNPOST}")
        return not found


def _read_signpost(store: "AbstractFileSystem", root: str) -> Signpost | None:
    try:
        return Signpost.parse(store.cat_file(f"{root}/{SIGNPOST}"))
    except FileNotFoundError:
        return None
