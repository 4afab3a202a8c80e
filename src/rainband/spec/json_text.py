"""JSON to plain data, refusing what `json.loads` would silently drop or crash on."""

import json
import re

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.limits import MAX_NESTING, TOO_DEEP
from rainband.spec.scalars import comma_advice, read_unquoted


class _Pairs(list[tuple[str, object]]):
    """An object's entries as written, kept until their dotted keys are known."""


def parse_json(text: str) -> object:
    try:
        data = json.loads(text, object_pairs_hook=_Pairs, parse_float=read_unquoted)
    except json.JSONDecodeError as error:
        raise SpecError(f"line {error.lineno}, column {error.colno}: {_explain(error)}") from None
    except RecursionError:
        raise SpecError(TOO_DEEP) from None
    except ValueError:
        raise SpecError("a number has too many digits") from None
    return _build(data, "", depth=0)


def _build(value: object, key: str, depth: int) -> object:
    if depth > MAX_NESTING:
        raise SpecError(TOO_DEEP)
    if isinstance(value, _Pairs):
        entries = {}
        for name, item in value:
            path = messages.dotted(key, messages.shorten(name))
            if name in entries:
                raise messages.refuse([(path, f"{path} is given twice; keep one")])
            entries[name] = _build(item, path, depth + 1)
        return entries
    if isinstance(value, list):
        return [_build(item, key, depth + 1) for item in value]
    return value


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos][-200:], error.doc[error.pos :][:200]
    start = re.search(r'"([^"]*)"\s*:\s*(-?\d+,)$', before)
    if start and (rest := re.match(r"\d+([eE][-+]?\d+)?", after)):
        written = start[2] + rest[0]
        return f"{start[1]} has {written}; {comma_advice(written)}"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one, or save the spec as YAML"
    if re.search(r",\s*\0\s*[]}]|\0,\s*[]}]", f"{before}\0{after}"):
        return "JSON allows no comma before a closing bracket; remove it"
    return f"not valid JSON: {error.msg}"
