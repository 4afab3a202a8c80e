"""What a batch does to a variable, in a form that a worker can repeat without computing the batch.

`total += loss.item()` should come to the same on every worker as in one process. So each batch's
effects go with its push, and every worker applies all of a step's, in the order of the batches.
"""

import enum
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rainband.tensors.flat import DTYPE_NAMES
from rainband.trainer.packing import PLAIN, pack, unpack
from rainband.trainer.variables.held import Variables
from rainband.trainer.variables.parts import WHOLE, Place, put
from rainband.trainer.variables.scopes import UNSET
from rainband.trainer.variables.snapshot import SHORT, Change, is_dense, size_of

_FEW = 16
"""The most values that are sent of what a batch assigns. More is taken for the batch's own data."""
MANY = 4096
"""The most that are sent of what it appends to a list."""


class Way(enum.StrEnum):
    SET = enum.auto()
    """The batch gives it a value, whatever it had."""
    LINEAR = enum.auto()
    """It becomes `factor * old + value`, as a total, a count or a moving average does."""
    EXTEND = enum.auto()
    QUOTIENT = enum.auto()
    """Of two that are linear, as the `avg` of a meter."""
    OWN = enum.auto()
    """None of those, or too large to be sent. Each worker has its own."""
    LEADS = enum.auto()
    """No batch has changed it, but the lead has, and perhaps no other worker."""


@dataclass(frozen=True)
class Kind:
    way: Way
    factor: float = 0
    terms: tuple[Place, ...] = ()


OWN, TIMER = Kind(Way.OWN), Kind(Way.OWN, math.nan)
"""Each worker has its own timers too, but that never matters."""


class Effect(NamedTuple):
    place: Place
    way: str
    value: Any = None
    factor: float = 0
    in_place: bool = False


Pair = tuple[Any, Any]
"""A variable's values before and after a batch."""


def kind_from(real: Change, onward: Pair, nudged: Sequence[Pair]) -> Kind:
    """By one batch: as it was computed, then once more, and then from `nudge`d values."""
    if real.place[-1] == "#" or real.new is UNSET:
        return OWN
    if real.key is WHOLE and isinstance(real.new, list):
        return Kind(Way.EXTEND) if 0 < size(_appended(real)) <= MANY else OWN
    first, second = onward
    if _appended(real) and type(second) is list and len(second) > len(first):
        return Kind(Way.EXTEND)  # the batch has begun the list, as in a `defaultdict(list)`
    numbers = [first, second, *chain(*nudged)]
    if not (nudged and all(map(is_number, numbers))):
        is_assigned = real.key is not WHOLE and max(size(first), size(second)) <= _FEW
        return Kind(Way.SET) if is_assigned and _text(first) == _text(second) else OWN
    if len({_exact(each).shape for each in numbers}) > 1:
        return OWN
    with np.errstate(all="ignore"):
        factor = _factor(real.old, onward, nudged)
    if factor is None or (not factor and size(first) > _FEW):
        return OWN
    return Kind(Way.LINEAR, factor) if factor else Kind(Way.SET)


def _factor(old: Any, onward: Pair, nudged: Sequence[Pair]) -> float | None:
    """The one with which `after = factor * before + constant` holds for all, if there is one."""
    first, second = map(_exact, onward)
    pairs = [(_exact(before), _exact(after)) for before, after in nudged]
    slope = float(np.mean((pairs[0][1] - second) / (pairs[0][0] - first)))
    is_narrow = _is_floating(onward[0]) and getattr(onward[0], "itemsize", 8) < 8
    if not -1e-4 < slope < 1 + 1e-4:
        return None
    is_whole = abs(slope - round(slope)) < (1e-4 if is_narrow or slope < 0.5 else 1e-6)
    factor = round(slope) if is_whole else round(slope, 4 if is_narrow else 9)
    if is_number(old) or not factor:
        pairs.append((_exact(old) if factor else first, first))
    constant, noise = second - factor * first, (1e-5 if is_narrow else 1e-9) * np.abs(first).max()
    holds = all(np.allclose(b - factor * a, constant, 1e-3, noise) for a, b in pairs)
    return factor if holds else None


def find_quotients(
    kinds: Mapping[Place, Kind], runs: Sequence[Mapping[Place, Any]]
) -> dict[Place, Kind]:
    """Among those of no other kind. Each run has the values that a batch left."""
    scalars = [at for at in kinds if all(is_number(r[at]) and size(r[at]) == 1 for r in runs)]
    linear = [at for at in scalars if kinds[at].way is Way.LINEAR]
    found = {}
    for at in (at for at in scalars if kinds[at] == OWN):
        # Another meter's count may be the same so far, so those beside it are tried first.
        terms = [each for each in linear if each[:-1] == at[:-1]]
        for total, count in chain(permutations(terms, 2), permutations(linear, 2)):
            if all(run[count] and run[at] == run[total] / run[count] for run in runs):
                found[at] = Kind(Way.QUOTIENT, terms=(total, count))
                break
    return found


def keep_together(kinds: Mapping[Place, Kind], changed: Mapping[Place, Change]) -> list[Place]:
    """Those that must stay with each worker because another does, which they may describe.

    Labels go with the logits that have as many rows, and a pointer with the queue in its object.
    """
    unsent = [changed[at] for at, kind in kinds.items() if kind is OWN]
    rows = {each for change in unsent for each in _rows(change)}
    holders = {c.at[:-1] for c in unsent if c.key is WHOLE and size(c.new) > SHORT}
    return [
        at
        for at, kind in kinds.items()
        if (len(at) > 2 and at[:-1] in holders)
        or (kind.way in (Way.SET, Way.EXTEND) and rows & _rows(changed[at]))
    ]


def _rows(change: Change) -> set[tuple[bool, int]]:
    """The lengths of what a batch has appended (True) or assigned (False)."""
    added = _appended(change)
    if change.key is WHOLE and not added:
        return set()
    value = added or change.new
    lengths = [len(leaf) for leaf in tree_leaves(value) if is_dense(leaf) and leaf.ndim]
    if not lengths and type(value) in (list, tuple):
        lengths = [len(value)]
    return {(bool(added), length) for length in lengths if length > 1}


def _appended(change: Change) -> list[Any]:
    """A list that is new in a container may have been appended to as well."""
    if not isinstance(change.new, list):
        return []
    if change.key is WHOLE:
        return change.new[len(change.old) :]
    return change.new[:] if change.old is UNSET and len(change.place) > 2 else []


def nudge(value: Any, upward: bool, number: int) -> Any:
    """A little, since the loop may take a logarithm or an exponential of it, or index by it.

    Each `number` moves by another amount, or else `mean = total / 1` would pass for a total.
    """
    if not _is_floating(value):
        return value + 1
    spread = number * 0.618 % 1 / 8
    return value * (1.25 + spread) + 0.125 if upward else value * (0.75 + spread) + 2**-20


def effect_of(change: Change, kind: Kind) -> Effect | None:
    old, new = _detached(change.old), _detached(change.new)
    place, in_place = change.place, change.key is WHOLE
    match kind.way:
        case Way.EXTEND if (added := _appended(change)) or (in_place and isinstance(new, list)):
            return Effect(place, kind.way, added) if size(added) < math.inf else None
        case Way.LINEAR if type(old) is float and type(new) in (int, float) and not new:
            pass  # a running total has been set back
        case Way.LINEAR if is_number(new):
            # A variable that had no number yet begins a total, or an average.
            begun = new if kind.factor == 1 else (1 - kind.factor) * new
            step = new - kind.factor * old if is_number(old) else begun
            return Effect(place, kind.way, step, kind.factor, in_place)
        case Way.QUOTIENT:
            return Effect(place, kind.way, kind.terms)
        case Way.OWN:
            is_assigned = not (in_place or isinstance(change.holder, dict | list) or new is UNSET)
            return Effect(place, kind.way) if is_assigned else None
    return Effect(place, Way.SET, new, in_place=in_place) if size(new) <= SHORT else None


def apply(effects: Sequence[Effect], variables: Variables) -> None:
    """In their order, but with the lead's values first and the quotients last."""
    effects = sorted(effects, key=lambda each: (each.way != Way.LEADS, each.way == Way.QUOTIENT))
    places = {at for effect in effects for at in (effect.place, effect.place[:-1])}
    found = dict(variables.at(places))
    if absent := [effect.place[:-1] for effect in effects if found[effect.place[:-1]] is UNSET]:
        _make_defaults(absent, variables)
        found = dict(variables.at(places))
    values, is_in_place = dict(found), dict[Place, bool]()
    for place, way, value, factor, in_place in effects:
        old = values[place]
        if way == Way.EXTEND and isinstance(old, list):
            old.extend(value)
        elif (new := _after(way, old, value, factor, values)) is not UNSET:
            values[place], is_in_place[place] = new, is_in_place.get(place, True) and in_place
    for place, in_place in is_in_place.items():
        if in_place and is_dense(found[place]):
            put(found[place], WHOLE, values[place])
        elif found[place[:-1]] is not UNSET:
            put(found[place[:-1]], place[-1], values[place])


def _make_defaults(places: Sequence[Place], variables: Variables) -> None:
    """As a batch has done, by looking them up in a `defaultdict`."""
    holders = dict(variables.at({at[:-1] for at in places if len(at) > 2}))
    for at in places:
        if isinstance(holder := holders.get(at[:-1]), defaultdict) and holder.default_factory:
            holder.setdefault(at[-1], holder.default_factory())


def _after(way: str, old: Any, value: Any, factor: float, values: Mapping[Place, Any]) -> Any:
    if way == Way.LINEAR and is_number(old):
        return _detached(old) * factor + value
    if way == Way.LINEAR:
        return value if factor == 1 else value / (1 - factor)
    if way == Way.QUOTIENT:
        total, count = (values.get(tuple(term)) for term in value)
        return total / count if is_number(total) and is_number(count) and count else UNSET
    return UNSET if way == Way.OWN else value


def encode(effects: Iterable[Effect]) -> bytes:
    def packed(effect: Effect) -> Effect:
        is_json = type(effect.value) in PLAIN or effect.way == Way.QUOTIENT
        return effect if is_json else effect._replace(value=pack(effect.value, "", None))

    return json.dumps(list(map(packed, effects))).encode()


def decode(data: bytes, device: torch.device) -> list[Effect]:
    return [
        Effect(
            tuple(place), way, value if way == Way.QUOTIENT else unpack(value, {}, device), *rest
        )
        for place, way, value, *rest in json.loads(data)
    ]


def is_number(value: Any) -> bool:
    """Or a short array of them."""
    if type(value) is int or type(value) is float:
        return True
    if is_dense(value):
        return 0 < size_of(value) <= SHORT and "bool" not in str(value.dtype)
    return isinstance(value, np.integer | np.floating)


def size(value: Any) -> float:
    """How many values it is made of. Infinite if one of them cannot be sent."""
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:
        parts = [*value, *value.values()] if kind is dict else value
        return math.inf if len(parts) > 2 * MANY else sum(map(size, parts))
    if kind is str:
        return 1 + len(value) // 64
    if is_dense(value):
        return size_of(value) if kind is np.ndarray or value.dtype in DTYPE_NAMES else math.inf
    return (
        1 if kind in PLAIN or isinstance(value, np.integer | np.floating | np.bool_) else math.inf
    )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _is_floating(value: Any) -> bool:
    return (
        value.is_floating_point()
        if isinstance(value, Tensor)
        else np.result_type(value).kind == "f"
    )


def _exact(value: Any) -> Any:
    return np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value, float)


def _text(value: Any) -> str:
    return json.dumps(pack(value, "", None))
