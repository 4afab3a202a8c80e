"""YAML to plain data and back.

Values are built straight from the parser's events. PyYAML's own loaders follow YAML 1.1 (`no` is
false, `010` is 8, `1e-3` is text), keep the last of two equal keys and recurse without a limit.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.scalars import comma_advice, read_unquoted

MAX_DEPTH = 32
_MAX_ALIASED = 200_000
"""How much aliases may add to a document, in characters of text plus values."""

_CORE_TAG = "tag:yaml.org,2002:"
# To YAML it is a letter, so in these places it would silently join a key or a number.
_STRAY_NO_BREAK_SPACE = re.compile(r"(^|:)\xa0|\xa0$")
_BEFORE_COMMA = re.compile(r"[-+]?\d+")
_AFTER_COMMA = re.compile(r"\d+([eE][-+]?\d+)?")


def parse_yaml(text: str, key: str = "") -> object:
    """The data in one YAML document. `key` is where it belongs in a spec, for messages."""
    text = text.replace("\n\ufeff", "\n")  # joined files keep their byte-order marks
    # Not libyaml, which refuses {sizes:[1, 2]} and JSON's "\ud83d\ude00", and whose errors do not
    # say what it found.
    try:
        return _Reader(yaml.parse(text, yaml.SafeLoader)).document(key)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        advice = ""
        if "'\\t'" in str(error.problem):
            advice = "; use spaces, not tabs"
        elif "\N{NO-BREAK SPACE}" in text:
            advice = "; the text has no-break spaces, which may need to be plain ones"
        elif error.context and error.context_mark:
            advice = f" ({error.context} from line {error.context_mark.line + 1})"
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise SpecError(f"{where}not valid YAML: {error.problem}{advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"line {line}: not valid YAML: it holds a control character") from None
    except (ValueError, OverflowError):  # PyYAML lets chr() fail on an escape such as "\U99999999".
        raise SpecError("not valid YAML: an escape in double quotes names no character") from None


def format_yaml(data: object) -> str:
    """YAML that `parse_yaml`, and any other reader, takes for the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        stays_text = type(read_unquoted(text)) is str and text.isprintable()
        return self.represent_scalar(f"{_CORE_TAG}str", text, style=None if stays_text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


class _Node(NamedTuple):
    value: object
    line: int
    size: int
    """Characters of text plus values, with every alias written out."""
    unquoted: str | None = None
    start: int = 0
    end: int = 0


def _refuse(line: int, key: str, sentence: str) -> SpecError:
    return messages.refuse([(key, f"line {line}: {sentence}")])


def _split_number(left: _Node, right: _Node) -> str | None:
    """`0,05`, if two neighbours in brackets are the halves of a number with a decimal comma."""
    if (
        right.start == left.end + 1
        and _BEFORE_COMMA.fullmatch(left.unquoted or "")
        and _AFTER_COMMA.fullmatch(right.unquoted or "")
    ):
        return f"{left.unquoted},{right.unquoted}"
    return None


def _decimal_comma(line: int, key: str, text: str) -> SpecError:
    return _refuse(line, key, f"{key or 'the value'} has {text}; {comma_advice(text)}")


class _Reader:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._aliased = 0

    def document(self, key: str) -> object:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), key, depth=0)
                if found is not None and node.value is not None:
                    raise _refuse(node.line, key, "a second document starts here; keep one")
                found = node.value if found is None else found
        return found

    def _node(self, event: Any, key: str, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _refuse(line, "", f"values are nested over {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line)
        if event.tag not in (None, f"{_CORE_TAG}str"):
            tag = messages.shorten(event.tag.replace(_CORE_TAG, "!!"))
            raise _refuse(line, key, f"the tag {tag} is not supported; write the plain value")
        if isinstance(event, yaml.MappingStartEvent):
            node = self._mapping(key, depth, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._sequence(key, depth, line)
        else:
            unquoted = None if event.style or event.tag else event.value
            if unquoted and _STRAY_NO_BREAK_SPACE.search(unquoted):
                sentence = f"{messages.show(unquoted)} has a no-break space; type a plain space"
                raise _refuse(line, key, sentence)
            value = event.value if unquoted is None else read_unquoted(unquoted)
            start, end = event.start_mark.index, event.end_mark.index
            node = _Node(value, line, 1 + len(event.value), unquoted, start, end)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int) -> _Node:
        # An anchor is recorded once its value is complete, so no value can contain itself.
        if anchor not in self._anchors:
            raise _refuse(line, "", f"*{messages.shorten(anchor)} refers to no earlier value")
        node = self._anchors[anchor]
        self._aliased += node.size
        if self._aliased > _MAX_ALIASED:
            raise _refuse(line, "", "the aliases expand to too much data")
        return _Node(node.value, line, node.size)

    def _sequence(self, key: str, depth: int, line: int) -> _Node:
        items: list[_Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, key, depth + 1))
        # [64,32] is a list of two, but the spacing in [0,9, 1] or the zero in [0,01] is a giveaway.
        joins = [_split_number(*pair) for pair in itertools.pairwise(items)]
        numbers = all(_AFTER_COMMA.fullmatch((item.unquoted or "").lstrip("+-")) for item in items)
        unevenly_spaced = numbers and not all(joins)
        for join in filter(None, joins):
            if unevenly_spaced or re.search(r",0\d", join):
                raise _decimal_comma(line, key, join)
        return _Node([item.value for item in items], line, 1 + sum(item.size for item in items))

    def _mapping(self, key: str, depth: int, line: int) -> _Node:
        entries: dict[object, object] = {}
        inherited: dict[object, object] = {}
        lines: dict[object, int] = {}
        size = 1
        previous: tuple[str, _Node] | None = None
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            head = self._node(event, key, depth + 1)
            if previous and (split := _split_number(previous[1], head)):
                raise _decimal_comma(head.line, previous[0], split)
            name = self._name(head, key)
            path = messages.dotted(key, messages.shorten(str(name)))
            if name in lines:
                sentence = f"{path} is given twice, here and on line {lines[name]}; keep one"
                raise _refuse(head.line, path, sentence)
            lines[name] = head.line
            node = self._node(next(self._events), path, depth + 1)
            if node.unquoted == "" and re.search(r"[:=]", head.unquoted or ""):
                sentence = f"{path} has no value; write a colon and a space after the key"
                raise _refuse(head.line, path, sentence)
            if head.unquoted == "<<":
                inherited = self._merged(node, key)
            else:
                entries[name] = node.value
            size += head.size + node.size
            previous = path, node
        return _Node(inherited | entries, line, size)

    @staticmethod
    def _name(head: _Node, key: str) -> object:
        if isinstance(head.value, dict | list):
            raise _refuse(head.line, key, "a key must be a name, not a list or a mapping")
        # A numeric key stays a number, to be refused where it would silently turn into text.
        is_number = type(head.value) in (int, float)
        return head.value if is_number or head.unquoted is None else head.unquoted

    @staticmethod
    def _merged(node: _Node, key: str) -> dict[object, object]:
        """The entries that `<<` brings in. Of several mappings, the first wins."""
        merged: dict[object, object] = {}
        for source in reversed(node.value) if isinstance(node.value, list) else [node.value]:
            if not isinstance(source, dict):
                raise _refuse(node.line, key, "<< must be given a mapping, or a list of them")
            merged |= source
        return merged
