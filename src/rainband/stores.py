"""Files that a URL names, such as `s3://bucket/path`, through fsspec.

Each store's own package finds its credentials, in the environment or in its configuration files.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rainband.errors import RainbandError, SpecError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

DRAFT = ".draft"
"""Ends the name of a file that is still being written."""
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
"""One slash will do, because that is what `pathlib` leaves of two."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}


def url_in(place: str | os.PathLike[str]) -> str | None:
    """None for a path on this machine."""
    if not (match := _SCHEME.match(text := os.fspath(place))):
        return None
    scheme, rest = match[1].lower(), text[match.end() :].removeprefix("/")
    return f"file:///{rest.lstrip('/')}" if scheme == "file" else f"{scheme}://{rest}"


def as_url(place: str | os.PathLike[str]) -> str:
    """Of a folder, which may be on this machine."""
    return (url_in(place) or f"file://{Path(place).absolute().as_posix()}").rstrip("/")


def check_local(path: str | os.PathLike[str]) -> None:
    """Or else a URL would make a folder called `s3:`."""
    if url := url_in(path):
        raise SpecError(
            f"{shown(url)} is a URL, but this takes a path on this machine; URLs are for data, "
            "weights, export, backup and --mirror"
        )


@contextmanager
def as_folder(place: str | os.PathLike[str]) -> Iterator[Path]:
    """To write in. For a URL it is a temporary one, whose files go there when the block ends."""
    if not (url := url_in(place)):
        yield Path(place)
        return
    store, root = locate(url)
    with tempfile.TemporaryDirectory(prefix="rainband-") as folder:
        yield Path(folder)
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            if not (name := path.relative_to(folder).as_posix()).startswith(".rainband/"):
                with reaching(url, "write"):
                    put(store, path, f"{root}/{name}")


def has_any(place: str | os.PathLike[str], names: Iterable[str]) -> bool:
    """Whether a folder does, here or at a URL."""
    if not (url := url_in(place)):
        return any(Path(place, name).exists() for name in names)
    store, root = locate(url)
    with reaching(url, "list"):
        return any(store.exists(f"{root}/{name}") for name in names)


def put(store: "AbstractFileSystem", source: Path, target: str) -> None:
    """A reader finds the old file or the whole new one."""
    if {"s3", "gs", "abfs"}.isdisjoint(_protocols(store)):  # those show only whole files anyway
        store.makedirs(target.rpartition("/")[0], exist_ok=True)
        store.put_file(str(source), draft := f"{target}{DRAFT}")
        store.mv(draft, target)
    else:
        store.put_file(str(source), target)


def names_under(store: "AbstractFileSystem", root: str) -> list[str]:
    """Of all files at any depth, each relative to `root`."""
    found = (path.removeprefix(root).lstrip("/") for path in store.find(root))
    return [name for name in found if not name.endswith("/")]


def _protocols(store: "AbstractFileSystem") -> list[str]:
    return [store.protocol] if isinstance(store.protocol, str) else list(store.protocol)


def shown(url: str) -> str:
    """Without a password or a signature."""
    parts = urlsplit(url)
    query = "" if parts.scheme.startswith("http") else url[len(url.partition("?")[0]) :]
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{query}"


def locate(url: str) -> tuple["AbstractFileSystem", str]:
    """The store, and the path in it. A process that has forked must ask again."""
    import fsspec

    _prepare_for_forks()
    scheme = url.partition(":")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise SpecError(
            f"{shown(url)} has the unknown scheme {scheme}; use s3, gs, az or another of fsspec's"
        ) from None
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        advice = f"pip install 'rainband[{extra}]'" if extra else str(error)
        missing = getattr(error.__cause__, "name", None) or f"for {scheme}"
        raise SpecError(f"{shown(url)} needs the package {missing}: {advice}") from None
    with reaching(url, "open"):
        store, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return store, path


@cache
def _prepare_for_forks() -> None:
    """Before 2025.5, fsspec keeps its event loop in a child, where that has no thread."""
    from fsspec.asyn import reset_lock

    os.register_at_fork(after_in_child=reset_lock)


@contextmanager
def reaching(url: str, verb: str, kind: type[RainbandError] = RainbandError) -> Iterator[None]:
    """Every store has errors of its own, which become one that names the URL."""
    try:
        yield
    except (RainbandError, MemoryError):
        raise
    except Exception as error:
        is_absent = isinstance(error, FileNotFoundError)
        reason = "it does not exist" if is_absent else str(error) or type(error).__name__
        raise kind(f"cannot {verb} {shown(url)}: {reason.replace(url, shown(url))}") from None
