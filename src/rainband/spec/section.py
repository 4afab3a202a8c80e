"""The base of every part of a spec: keys in any spelling, and all mistakes in one `SpecError`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.functional_validators import ModelWrapValidatorHandler

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.messages import Problem, dotted, fold

_OUT_OF_RANGE = {"greater_than", "greater_than_equal", "less_than", "less_than_equal"}


def respell(data: Mapping[Any, object], names: Iterable[str], prefix: str) -> dict[Any, Any]:
    """A copy of `data` whose keys are spelled as in `names`. Unknown keys are left as they are."""
    proper = {fold(name): name for name in names}
    written: dict[object, object] = {}
    for key in data:
        name = proper.get(fold(key), key) if isinstance(key, str) else key
        if name in written:
            raise given_twice(dotted(prefix, name), written[name], key)
        written[name] = key
    return {name: data[key] for name, key in written.items()}


def given_twice(key: str, first: object, second: object) -> SpecError:
    return messages.refuse([(key, f"{key} is given twice, as {first} and {second}; keep one")])


class Section(BaseModel):
    """A frozen group of keys. Building one from bad values raises `SpecError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prefix: ClassVar[str] = ""
    """The key under which this section stands in a spec."""

    def leaves(self) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
        """Each key's path and value, through all inner sections, and whether it was given."""
        for key, value in self:
            if isinstance(value, Section):
                for path, leaf, is_given in value.leaves():
                    yield (key, *path), leaf, is_given
            else:
                yield (key,), value, key in self.model_fields_set

    @classmethod
    def _prepare(cls, data: Mapping[Any, object]) -> dict[Any, Any]:
        """The input with its keys respelled and its short forms written out."""
        return respell(data, cls.model_fields, cls.prefix)

    @classmethod
    def _unknown(cls, key: object) -> Problem:
        known = {name: dotted(cls.prefix, name) for name in cls.model_fields}
        return messages.unknown_key(cls.prefix, key, known, cls.model_fields)

    def _conflicts(self) -> Iterator[Problem]:
        """What is wrong between keys, each of which is valid by itself."""
        return iter(())

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, data: object, handler: ModelWrapValidatorHandler["Section"]) -> "Section":
        if isinstance(data, cls):
            return handler(data)
        if not isinstance(data, Mapping):
            advice = f"it must be a mapping, with keys such as {next(iter(cls.model_fields))}"
            raise messages.refuse([messages.bad_value(cls.prefix, data, advice)])
        given = cls._prepare(data)
        known = {key: value for key, value in given.items() if key in cls.model_fields}
        problems = [cls._unknown(key) for key in given if key not in known]
        try:
            section = handler(known)
        except ValidationError as error:
            raise messages.refuse([*problems, *cls._explain(error, known)]) from None
        # A misspelled key would also show up as a missing one, so conflicts wait until it is fixed.
        if problems := problems or list(section._conflicts()):
            raise messages.refuse(problems)
        return section

    @classmethod
    def _explain(cls, error: ValidationError, given: Mapping[str, object]) -> Iterator[Problem]:
        for detail in error.errors():
            name = str(detail["loc"][0])
            key, field = dotted(cls.prefix, name), cls.model_fields[name]
            raised = detail.get("ctx", {}).get("error")
            if detail["type"] == "missing":
                yield key, f"{key} is required. {field.description}"
            elif detail["type"] in _OUT_OF_RANGE:
                advice = f"it must be {messages.allowed_range(field)}"
                yield messages.bad_value(key, given[name], advice)
            elif isinstance(raised, ValueError) and isinstance(raised.__cause__, SpecError):
                yield from raised.__cause__.problems
            else:
                yield messages.bad_value(key, given[name], str(raised or detail["msg"]))


class Parent(Section):
    """A section that holds other sections."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_going(cls, value: object, handler: ValidatorFunctionWrapHandler) -> object:
        # After a section's mistakes, pydantic goes on to the next key only if given a ValueError.
        try:
            return handler(value)
        except SpecError as error:
            raise ValueError(str(error)) from error
