"""YAML to plain data and back.

ruamel.yaml parses the text, and resolves anchors and merges. What an unquoted value means is for
`scalars.read_unquoted` to say, since YAML's versions disagree about `no`, `010` and `1e-3`.
"""

import io
import sys
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.scanner import Scanner

from rainband.errors import SpecError
from rainband.spec.limits import TOO_DEEP
from rainband.spec.scalars import read_unquoted
from rainband.spec.yaml_nodes import NAME, TEXT, UNQUOTED, CheckingComposer, refuse


def parse_yaml(text: str, key: str = "") -> object:
    """The data in one YAML document. `key` is where it belongs in a spec, for messages."""
    text = text.replace("\n\ufeff", "\n")  # joined files keep their byte-order marks
    try:
        return _load(text, key)
    except MarkedYAMLError as error:
        raise SpecError(_explain(error, text)) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"line {line}: not valid YAML: it holds a control character") from None
    except (ValueError, OverflowError):  # from chr(), for an escape such as "\U99999999"
        raise SpecError("not valid YAML: an escape in double quotes names no character") from None
    except AssertionError:  # how the library refuses a version
        raise SpecError("the %YAML line must say 1.1 or 1.2; change or remove it") from None
    except RecursionError:  # aliases within aliases
        raise SpecError(TOO_DEEP) from None


def format_yaml(data: object) -> str:
    """YAML that `parse_yaml`, and any other reader, takes for the same data."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version = (1, 1)  # most readers follow it, and take 1:30 for a number unless it is quoted
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = sys.maxsize
    yaml.dump(data, stream)
    return stream.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


def _load(text: str, key: str) -> object:
    # Not libyaml, which refuses JSON's "\ud83d\ude00", and whose errors do not say what it found.
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Composer, yaml.Constructor = _Scanner, CheckingComposer, _Constructor
    yaml.composer.keys = [key]
    found = None
    for node in yaml.compose_all(text):
        data = yaml.constructor.construct_document(node)
        if found is None:
            found = data
        elif data is not None:
            raise refuse(node, key, "a second document starts here; keep one")
    return found


def _explain(error: MarkedYAMLError, text: str) -> str:
    advice = ""
    if "'\\t'" in str(error.problem):
        advice = "; use spaces, not tabs"
    elif "\N{NO-BREAK SPACE}" in text:
        advice = "; the text has no-break spaces, which may need to be plain ones"
    elif error.context and error.context_mark:
        advice = f" ({error.context} from line {error.context_mark.line + 1})"
    mark = error.problem_mark
    where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    return f"{where}not valid YAML: {error.problem}{advice}"


class _Scanner(Scanner):
    """The library takes the colons in `{sizes:[1, 2], bias:}` for the last letters of the keys."""

    scanner_processing_version = (1, 1)
    """In 1.1 no word in brackets starts with a colon, so the one given back is not read again."""

    def scan_plain(self) -> Any:
        token, reader = super().scan_plain(), self.reader
        if self.flow_level and token.value.endswith(":") and reader.peek() in ",[]{}":
            token.value = token.value[:-1].rstrip(" ")
            reader.pointer -= 1
            reader.index -= 1
            reader.column -= 1
        return token


class _Constructor(SafeConstructor):
    """A class of our own, so that other users of the library do not get these tags."""


_Constructor.add_constructor(UNQUOTED, lambda _, node: read_unquoted(node.value))
_Constructor.add_constructor(NAME, lambda _, node: node.value)


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> Any:
        stays_text = type(read_unquoted(text)) is str and text.isprintable()
        return self.represent_scalar(TEXT, text, style=None if stays_text else '"')


_Representer.add_representer(str, _Representer.represent_text)
