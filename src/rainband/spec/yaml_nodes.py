"""Refuses what is valid YAML but cannot be meant, or is too large, as its nodes are read."""

import itertools
import re
from typing import Any

from yaml import AliasEvent, MappingNode, Node, SafeLoader, ScalarNode, SequenceNode

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.limits import MAX_ALIASED, MAX_NESTING, TOO_DEEP
from rainband.spec.scalars import comma_advice, read_unquoted

_CORE = "tag:yaml.org,2002:"
TEXT, _MERGE = f"{_CORE}str", f"{_CORE}merge"
UNQUOTED = "!unquoted"
"""The tag of a scalar that `read_unquoted` gives a value."""
NAME = "!name"
"""The tag of an unquoted key that stays text, as `true` and `null` do."""

# To YAML it is a letter, so in these places it would silently join a key or a number.
_STRAY_NO_BREAK_SPACE = re.compile(r"(^|:)\xa0|\xa0$")
_BEFORE_COMMA = re.compile(r"[-+]?\d+")
_AFTER_COMMA = re.compile(r"\d+([eE][-+]?\d+)?")


def refuse(where: Any, key: str, sentence: str) -> SpecError:
    return messages.refuse([(key, f"line {_line(where)}: {sentence}")])


class CheckingLoader(SafeLoader):
    """It also tags the unquoted scalars, in place of the library's guesses at their types.

    It is not libyaml's loader, which refuses `{sizes:[1, 2]}` and JSON's surrogate pairs, and
    whose errors do not say what it found.
    """

    def __init__(self, text: str, key: str) -> None:
        super().__init__(text)
        self.keys = [key]
        """The dotted keys of the document, and of each node that is being read within it."""
        self._aliased = 0

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        """In a mapping, `index` is None for a key, and that key for its value."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        key = _path(self.keys[-1], index) if isinstance(index, Node) else self.keys[-1]
        if len(self.keys) - 1 > MAX_NESTING:
            raise refuse(event, "", TOO_DEEP)
        if isinstance(event, AliasEvent):
            return self._alias(event)
        if event.tag not in (None, TEXT):
            tag = messages.shorten(event.tag.replace(_CORE, "!!"))
            raise refuse(event, key, f"the tag {tag} is not supported; write the plain value")
        self.keys.append(key)
        self.anchors.pop(event.anchor, None)  # YAML lets a name be given again
        node = super().compose_node(parent, index)
        assert node is not None
        self.keys.pop()
        if isinstance(node, MappingNode):
            _check_mapping(node, key)
        elif isinstance(node, SequenceNode):
            _check_sequence(node, key)
        elif not (event.style or event.tag):
            _check_unquoted(node, key)
            is_key = isinstance(parent, MappingNode) and index is None
            node.tag = _key_tag(node.value) if is_key else UNQUOTED
        return node

    def _alias(self, event: Any) -> Node:
        # A node with no end is still being read, and so would contain itself.
        if event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
            raise refuse(event, "", f"*{messages.shorten(event.anchor)} refers to no earlier value")
        node = self.anchors[self.get_event().anchor]  # type: ignore[no-untyped-call]
        self._aliased += _size(node)
        if self._aliased > MAX_ALIASED:
            raise refuse(event, "", "the aliases expand to too much data")
        if isinstance(node, ScalarNode):  # its spelling was checked where it was written
            return ScalarNode(node.tag, node.value, event.start_mark, event.end_mark, style="*")
        return node


CheckingLoader.add_constructor(UNQUOTED, lambda _, node: read_unquoted(node.value))
CheckingLoader.add_constructor(NAME, lambda _, node: node.value)


def _key_tag(text: str) -> str:
    if text == "<<":
        return _MERGE
    # A numeric key stays a number, to be refused where it would silently turn into text.
    return UNQUOTED if type(read_unquoted(text)) in (int, float) else NAME


def _size(node: Node) -> int:
    """Characters of text plus values, with every alias written out."""
    if isinstance(node, ScalarNode):
        return 1 + len(node.value)
    inner = itertools.chain(*node.value) if isinstance(node, MappingNode) else node.value
    return 1 + sum(map(_size, inner))


def _check_unquoted(node: Node, key: str) -> None:
    if _STRAY_NO_BREAK_SPACE.search(node.value):
        sentence = f"{messages.show(node.value)} has a no-break space; type a plain space"
        raise refuse(node, key, sentence)


def _check_sequence(node: Node, key: str) -> None:
    # [64,32] is a list of two, but the spacing in [0,9, 1] or the zero in [0,01] is a giveaway.
    joins = [_split_number(*pair) for pair in itertools.pairwise(node.value)]
    numbers = all(_AFTER_COMMA.fullmatch(_unquoted(item).lstrip("+-")) for item in node.value)
    unevenly_spaced = numbers and not all(joins)
    for join in filter(None, joins):
        if unevenly_spaced or re.search(r",0\d", join):
            raise _decimal_comma(node, key, join)


def _check_mapping(node: Node, key: str) -> None:
    for (head, value), (following, _) in itertools.pairwise(node.value):
        if split := _split_number(value, following):
            raise _decimal_comma(following, _path(key, head), split)
    lines: dict[object, int] = {}
    for head, value in node.value:
        if not isinstance(head, ScalarNode):
            raise refuse(head, key, "a key must be a name, not a list or a mapping")
        name = read_unquoted(head.value) if head.tag == UNQUOTED else head.value
        path = _path(key, head)
        if name in lines:
            sentence = f"{path} is given twice, here and on line {lines[name]}; keep one"
            raise refuse(head, path, sentence)
        lines[name] = _line(head)
        if value.tag == UNQUOTED and not value.value and re.search(r"[:=]", _unquoted(head)):
            sentence = f"{path} has no value; write a colon and a space after the key"
            raise refuse(head, path, sentence)


def _split_number(left: Node, right: Node) -> str | None:
    """`0,05`, if two neighbours in brackets are the halves of a number with a decimal comma."""
    if (
        right.start_mark.index == left.end_mark.index + 1
        and _BEFORE_COMMA.fullmatch(_unquoted(left))
        and _AFTER_COMMA.fullmatch(_unquoted(right))
    ):
        return f"{left.value},{right.value}"
    return None


def _decimal_comma(node: Node, key: str, text: str) -> SpecError:
    return refuse(node, key, f"{key or 'the value'} has {text}; {comma_advice(text)}")


def _unquoted(node: Node) -> str:
    """Its text, if that is written here with no quotes, and otherwise nothing."""
    is_unquoted = isinstance(node, ScalarNode) and not node.style and node.tag != TEXT
    return node.value if is_unquoted else ""


def _path(key: str, head: Node) -> str:
    is_name = isinstance(head, ScalarNode)
    return messages.dotted(key, messages.shorten(head.value)) if is_name else key


def _line(where: Any) -> int:
    """Of a node or an event."""
    return int(where.start_mark.line) + 1
