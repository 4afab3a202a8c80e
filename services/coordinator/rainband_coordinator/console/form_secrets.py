"""The password fields for a run's secrets. Their values are kept apart from all other fields."""

from collections.abc import Iterable, Mapping

from rainband.errors import SpecError
from rainband.job.secrets import check_values
from rainband.spec.messages import Problem

SECRET = "secret:"
"""How the name of such a field starts."""


def take_secrets(fields: dict[str, str]) -> dict[str, str]:
    """Removes them from `fields`, which may then be shown. Gives those that were filled in."""
    taken = {name: fields.pop(name) for name in list(fields) if name.startswith(SECRET)}
    return {name.removeprefix(SECRET): value for name, value in taken.items() if value}


def secret_mistakes(names: Iterable[str], values: Mapping[str, str]) -> list[Problem]:
    problems = []
    for name in names:
        try:
            check_values([name], values)
        except SpecError as error:
            sentence = str(error) if name in values else f"the secret {name} needs a value"
            problems.append((SECRET + name, sentence))
    return problems
