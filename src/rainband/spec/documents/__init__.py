"""A YAML or JSON file as plain data, in whichever encoding an editor saved it."""

import codecs
import os
from pathlib import Path

from rainband.errors import SpecError
from rainband.spec.documents.json_text import parse_json
from rainband.spec.documents.yaml_text import parse_yaml
from rainband.spec.limits import MAX_SPEC_BYTES
from rainband.spec.messages import locate

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return _decode(_read(Path(path)))
    except SpecError as error:
        raise locate(error, os.fspath(path)) from None


def read_document(path: str | os.PathLike[str]) -> object:
    """The data in a file: JSON if its name ends in `.json`, otherwise YAML."""
    file, text = Path(path), read_text(path)
    try:
        if not text.strip():
            return None
        if text.lstrip().startswith("```"):
            raise SpecError("the file starts with a Markdown fence; remove the ``` lines")
        return parse_json(text) if file.suffix.lower() == ".json" else parse_yaml(text)
    except SpecError as error:
        raise locate(error, os.fspath(path)) from None


def _read(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_SPEC_BYTES + 1)
    except FileNotFoundError:
        raise SpecError("there is no such file") from None
    except IsADirectoryError:
        raise SpecError("this is a folder; give a model file or a spec file") from None
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read the file: {getattr(error, 'strerror', error)}") from None
    if len(raw) > MAX_SPEC_BYTES:
        raise SpecError("the file is over 1 MB, which is too large for a spec")
    return raw


def _encoding(raw: bytes) -> str:
    for marks, encoding in _MARKS:
        if raw.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of the first character, which is ASCII.
    if raw[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if raw[1:2] == b"\0" else "utf-8"


def _decode(raw: bytes) -> str:
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SpecError(f"line {line} is not {encoding.upper()} text; save it as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
