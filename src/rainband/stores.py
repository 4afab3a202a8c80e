"""Files that a URL names, such as `s3://bucket/path`, through fsspec.

Each store's own package finds its credentials, in the environment or in its configuration files.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rainband.errors import RainbandError, SpecError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
"""One slash will do, because that is what `pathlib` leaves of two."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}


def url_in(place: str | os.PathLike[str]) -> str | None:
    """None for a path on this machine."""
    if not (match := _SCHEME.match(text := os.fspath(place))):
        return None
    scheme, rest = match[1].lower(), text[match.end() :].removeprefix("/")
    return f"file:///{rest.lstrip('/')}" if scheme == "file" else f"{scheme}://{rest}"


def shown(url: str) -> str:
    """Without a password or a signature."""
    parts = urlsplit(url)
    query = "" if parts.scheme.startswith("http") else url[len(url.partition("?")[0]) :]
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{query}"


def locate(url: str) -> tuple["AbstractFileSystem", str]:
    """The store, and the path in it. A process that has forked must ask again."""
    import fsspec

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
