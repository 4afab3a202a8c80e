"""A YAML or JSON file as plain data, in whichever encoding an editor saved it."""

import io
import json
import os
from pathlib import Path

from rainband.errors import SpecError
from rainband.spec.json_text import parse_json
from rainband.spec.limits import MAX_SPEC_BYTES
from rainband.spec.messages import located
from rainband.spec.yaml_text import parse_yaml


def read_document(path: str | os.PathLike[str]) -> object:
    """The data in a file: JSON if its name ends in `.json`, otherwise YAML."""
    with located(path):
        return parse_document(read_text(path), path)


def parse_document(text: str, path: str | os.PathLike[str]) -> object:
    if not text.strip():
        return None
    if text.lstrip().startswith("```"):
        raise SpecError("the file starts with a Markdown fence; remove the ``` lines")
    return parse_json(text) if Path(path).suffix.lower() == ".json" else parse_yaml(text)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as stream:
            raw = stream.read(MAX_SPEC_BYTES + 1)
        if len(raw) > MAX_SPEC_BYTES:
            raise SpecError("the file is over 1 MB, which is too large for a spec")
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read().lstrip("\ufeff")
    except FileNotFoundError:
        raise SpecError("there is no such file") from None
    except IsADirectoryError:
        raise SpecError("this is a folder; give a model file or a spec file") from None
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise SpecError(f"line {line} is not {encoding} text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read the file: {getattr(error, 'strerror', error)}") from None
