"""Every mistake in some changes to a spec.

A spec looks for conflicts only once each key is valid by itself. So the changes that it refuses
are set aside, and it is asked again about the rest.
"""

import re
from collections.abc import Iterable, Mapping

from rainband.errors import SpecError
from rainband.job.code_checks import Overrides, mode_problems
from rainband.spec import RunSpec, limits
from rainband.spec.messages import Problem
from rainband.spec.overrides import join
from rainband.spec.run import SECTIONS


def find_mistakes(
    spec: RunSpec, changes: Mapping[str, object], overrides: Overrides, unread: Iterable[str]
) -> list[Problem]:
    """`unread` are the keys that are missing from `changes` because their text had no meaning."""
    settings = SECTIONS.settings(changes)
    solver = {path[1]: value for path, value in settings.items() if path[:-1] == ("solver",)}
    set_aside = set(unread)
    found = [p for p in overrides.problems(dict(spec.solver) | solver) if p[0] not in set_aside]
    idle = dict.fromkeys(key for key, _ in found)
    left = {key: set(map(join, SECTIONS.settings({key: changes[key]}))) for key in changes}
    while problems := _problems(spec, {key: changes[key] for key in left} | idle):
        told = set_aside | {key for key, _ in found}
        found += [p for p in problems if p[0] not in told and not _mentions([p], set_aside)]
        to_blame = [key for key, paths in left.items() if _is_about(problems, paths)]
        to_blame = to_blame or [key for key, paths in left.items() if _mentions(problems, paths)]
        if not to_blame:
            break
        set_aside.update(*(left.pop(key) for key in to_blame))
    return found


def _problems(spec: RunSpec, changes: Mapping[str, object]) -> list[Problem]:
    try:
        changed = spec.replace(changes)
        limits.check_numbers(changed.to_dict())
    except SpecError as error:
        return error.problems
    return mode_problems(changed)


def _is_about(problems: list[Problem], keys: set[str]) -> bool:
    """One of the keys, or a part of one's value."""
    wrong = [key.replace("[", ".") + "." for key, _ in problems]
    return any(each.startswith(f"{key}.") for each in wrong for key in keys)


def _mentions(problems: list[Problem], keys: set[str]) -> bool:
    """A conflict names its other key. If that was set aside, the conflict may not be real."""
    words = {word for _, text in problems for word in re.findall(r'"[^"]*"|[\w.-]*\w', text)}
    return not keys.isdisjoint(words)
