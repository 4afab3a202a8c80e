"""`--restore`: fills a new state folder from a mirror or a backup."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rainband import stores
from rainband.disk.writing import write_atomically, writing
from rainband.errors import AuthError, SpecError, StateError
from rainband.node.head import Signpost
from rainband.rpc.address import Address
from rainband.rpc.sealing import decrypt, encrypt

DATABASE = "rainband.db"
SIGNPOST = "head.json"
"""Only a mirror has one."""
CA_CERTIFICATE, CA_KEY, SEALED_KEY = "tls/ca.pem", "tls/ca.key", "tls/ca.key.sealed"
_SOURCE = "restored-from"
_TRANSFERS = 8
_ANSWER_SECONDS = 3.0


def seal_key(token: str, key: bytes) -> bytes:
    return encrypt(token, CA_KEY, key)


def restored_from(state: Path) -> str:
    with suppress(FileNotFoundError):
        return (state / _SOURCE).read_text("utf-8")
    return ""


def restore(place: str | os.PathLike[str], state: Path, token: str) -> None:
    """A folder that has come from there already stays as it is, so a command can be repeated."""
    url = stores.as_url(place)
    if restored_from(state) != url:
        if any(path.name not in ("lock", "lost+found") for path in state.glob("*")):
            raise SpecError(f"{state} is not empty; --restore needs a new or an empty --state")
    elif (state / DATABASE).exists():
        return
    store, root = stores.locate(url)

    def fetch(name: str, target: str = "") -> None:
        (path := state / (target or name)).parent.mkdir(parents=True, exist_ok=True)
        with stores.reaching(f"{url}/{name}", "read"):
            store.get_file(f"{root}/{name}", str(path))

    with stores.reaching(url, "read"):
        names = set(filter(_belongs, stores.names_under(store, root)))
        small = {n: store.cat_file(f"{root}/{n}") for n in names & {SIGNPOST, SEALED_KEY}}
    if DATABASE not in names:
        raise SpecError(
            f"{stores.shown(url)} has no {DATABASE}, so it is no mirror or whole backup"
        )
    if SIGNPOST in small:
        _check_gone(Signpost.parse(small[SIGNPOST]), url)
    key = _unseal_key(token, small[SEALED_KEY], url) if SEALED_KEY in small else None
    with writing(state), ThreadPoolExecutor(_TRANSFERS) as pool:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(state / _SOURCE, [url.encode()], 0o600)
        list(pool.map(fetch, names - {DATABASE, SEALED_KEY}))
        if key:
            write_atomically(state / CA_KEY, [key], 0o600)
        fetch(DATABASE, draft := DATABASE + stores.DRAFT)
        os.sync()
        (state / draft).replace(state / DATABASE)  # last, since it marks the copy as whole


def _belongs(name: str) -> bool:
    return ".." not in PurePosixPath(name).parts and not name.endswith(stores.DRAFT)


def _check_gone(signpost: Signpost, url: str) -> None:
    address = Address.parse(signpost.address)
    with suppress(OSError), socket.create_connection((address.host, address.port), _ANSWER_SECONDS):
        raise StateError(
            f"{stores.shown(url)} is the mirror of the head at {address}, which still answers; "
            "stop that one first, or start a second cluster from a backup"
        )


def _unseal_key(token: str, sealed: bytes, url: str) -> bytes:
    if (key := decrypt(token, CA_KEY, sealed)) is None:
        raise AuthError(
            f"the keys in {stores.shown(url)} are encrypted with another token; give the old "
            "head's in RAINBAND_TOKEN or RAINBAND_TOKEN_FILE. If that is lost, delete the folder "
            "tls there: the runs then come back, and the machines must join again"
        )
    return key
