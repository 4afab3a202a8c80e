"""The zip in which a model file and its neighbours, or a whole project, travel to the workers."""

import io
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from rainband.errors import LimitError, SpecError
from rainband.job.sources import find_sources
from rainband.spec import limits
from rainband.text import encodable

_DIRECTORY_ENTRY = b"PK\x01\x02"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)
_MAX_NAME_BYTES = 1_000
_MAX_PART_BYTES = 255


def pack(model_path: Path | str, is_private: Callable[[Path], bool] = lambda _: False) -> bytes:
    """With its neighbours. The same sources always give the same bytes."""
    model = Path(model_path)
    with _reading():
        sources = find_sources(model, is_private)
        files = {path.relative_to(model.parent).as_posix(): path for path in sources}
        for name in (name for name in files if encodable(name) != name):
            raise SpecError(f"the name of {encodable(str(files[name]))} is not UTF-8; rename it")
        if excess := _excess(files, 3, _top):
            raise LimitError(
                f"{model} and its neighbours come to {excess}. "
                "Give the model a folder of its own, or install large packages on the workers"
            )
        return _zip({zipfile.ZipInfo(name): path for name, path in files.items()})


def pack_project(root: Path, files: Mapping[str, Path]) -> bytes:
    """These files, by their names in it. Those that are programs stay so."""
    with _reading("; mend that, or list it in project.exclude"):
        entries = {_project_entry(name, path): path for name, path in files.items()}
        if excess := _excess(files, 5, str):
            raise LimitError(
                f"the project {root} comes to at least {excess}. List what need not travel in "
                ".gitignore or project.exclude, and keep large data where the workers can open it"
            )
        data = _zip(entries)
    check(data)  # files that do not shrink come to a little more as a zip
    return data


def sizes(data: bytes) -> dict[str, int]:
    """Of each file in a bundle that was packed here."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {entry.filename: entry.file_size for entry in archive.infolist()}


def size_text(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"


def check(data: bytes) -> None:
    """Raises `SpecError` or `LimitError` for any bundle that `unpack` would refuse."""
    for _ in _read(data):
        pass


def unpack(data: bytes, folder: Path) -> None:
    """Writes the bundle's files under `folder`. A refused bundle writes nothing at all."""
    root = folder.resolve()
    files = {root / entry.filename: (entry, content) for entry, content in _read(data)}
    for target in files:
        if target.resolve() != target:
            raise SpecError(f"cannot unpack the bundle through the link on the way to {target}")
    root.mkdir(parents=True, exist_ok=True)
    for target, (entry, content) in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        if entry.external_attr >> 16 & stat.S_IXUSR:
            target.chmod(target.stat().st_mode | stat.S_IXUSR)


@contextmanager
def _reading(advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"cannot read {error.filename}: {error.strerror}{advice}") from None


def _project_entry(name: str, path: Path) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    if fault := "is not UTF-8" if encodable(name) != name else _fault(entry):
        raise SpecError(f"the name {name!r} {fault}; rename it, or list it in project.exclude")
    if path.stat().st_mode & stat.S_IXUSR:
        entry.external_attr = (stat.S_IFREG | 0o700) << 16
    return entry


def _zip(entries: Mapping[zipfile.ZipInfo, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for entry, path in entries.items():
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _excess(files: Mapping[str, Path], shown: int, weighed_as: Callable[[str], str]) -> str:
    """How they are over a limit and which are most to blame, if they are."""
    counts = Counter(map(_top, files))
    if counts.total() > limits.MAX_BUNDLE_FILES:
        excess = f"{counts.total():,} files, and the limit is {limits.MAX_BUNDLE_FILES:,}"
        biggest = [f"{name} ({count:,})" for name, count in counts.most_common(shown)]
        return f"{excess}; the biggest are {', '.join(biggest)}"
    weights: Counter[str] = Counter()
    for name, path in files.items():
        weights[weighed_as(name)] += path.stat().st_size
    if weights.total() > limits.MAX_BUNDLE_BYTES:
        excess = (
            f"{size_text(weights.total())}, and the limit is {size_text(limits.MAX_BUNDLE_BYTES)}"
        )
        biggest = [f"{name} ({size_text(count)})" for name, count in weights.most_common(shown)]
        return f"{excess}; the biggest are {', '.join(biggest)}"
    return ""


def _top(name: str) -> str:
    return "".join(name.partition("/")[:2])


def _read(data: bytes) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    limit = size_text(limits.MAX_BUNDLE_BYTES)
    if len(data) > limits.MAX_BUNDLE_BYTES:
        raise LimitError(f"the bundle is {size_text(len(data))}; the limit is {limit}")
    # Counted in the raw bytes, since merely opening a zip of a million entries takes a gigabyte.
    if data.count(_DIRECTORY_ENTRY) > limits.MAX_BUNDLE_FILES:
        raise LimitError(f"the bundle has more than {limits.MAX_BUNDLE_FILES:,} files")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist():
                if fault := _fault(entry):
                    raise SpecError(f"the bundle's entry {entry.filename[:200]!r} {fault}")
            files = [entry for entry in archive.infolist() if entry.filename[-1] != "/"]
            _check_distinct([entry.filename for entry in files])
            if (total := sum(entry.file_size for entry in files)) > limits.MAX_BUNDLE_BYTES:
                raise LimitError(f"the bundle unpacks to {size_text(total)}; the limit is {limit}")
            for entry in files:
                with archive.open(entry) as file:
                    # A bounded read inflates no more than the entry declared, whatever it holds.
                    yield entry, file.read(entry.file_size + 1)
    except (SpecError, LimitError):
        raise
    except _DAMAGE as error:
        raise SpecError(f"the bundle is not a valid zip: {error}") from None


def _fault(entry: zipfile.ZipInfo) -> str | None:
    name = entry.filename
    parts = name.removesuffix("/").split("/")
    if PureWindowsPath(name).anchor or "\\" in name or {"", ".", ".."}.intersection(parts):
        return "is not a plain path inside the bundle"
    longest = max(len(part.encode()) for part in parts)
    if longest > _MAX_PART_BYTES or len(name.encode()) > _MAX_NAME_BYTES:
        return "has too long a name"
    if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
        return "is a link or a special file"
    # The other methods' decoders cannot be told to stop at a size.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed with something other than deflate"
    return None


def _check_distinct(names: list[str]) -> None:
    paths = Counter(PurePosixPath(name) for name in names)
    # In this order a file comes straight before anything that would need it to be a folder.
    ordered = sorted(paths, key=lambda path: path.parts)
    for path, following in zip(ordered, [*ordered[1:], None], strict=False):
        if paths[path] > 1 or (following and following.parts[: len(path.parts)] == path.parts):
            raise SpecError(f"the bundle uses the name {str(path)[:200]!r} twice")
