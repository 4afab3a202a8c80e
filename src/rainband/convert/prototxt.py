"""Parses a Caffe `solver.prototxt`, with a schema of just the fields that are converted."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from rainband.errors import SpecError
from rainband.spec.scalars import comma_advice

_Field = descriptor_pb2.FieldDescriptorProto
_REAL = "base_lr momentum momentum2 rms_decay delta weight_decay gamma power clip_gradients"
_WHOLE = "max_iter stepsize stepvalue test_interval test_iter snapshot random_seed iter_size"
_FIELDS = {
    **dict.fromkeys(_REAL.split(), _Field.TYPE_DOUBLE),
    **dict.fromkeys(_WHOLE.split(), _Field.TYPE_INT64),
    **dict.fromkeys(("type", "lr_policy", "regularization_type"), _Field.TYPE_STRING),
    "solver_type": _Field.TYPE_ENUM,
}
_REPEATED = ("stepvalue", "test_iter")
SOLVER_TYPES = ("SGD", "NESTEROV", "ADAGRAD", "RMSPROP", "ADADELTA", "ADAM")
"""The older enum, by number."""
# The format allows a comma between fields, so the parser would take `0,9` for 0.
_DECIMAL_COMMA = re.compile(
    r"^[^#\"'\n]*?\b(\w+)\s*:\s*([-+]?\d+,\d+(?:[eE][-+]?\d+)?)", re.MULTILINE
)


def parse(text: str) -> tuple[dict[str, Any], list[str]]:
    """The values of the known fields that are there, and the names of all others."""
    if found := _DECIMAL_COMMA.search(text):
        line = text.count("\n", 0, found.start(1)) + 1
        raise SpecError(f"line {line}: {found[1]} is {found[2]}; {comma_advice(found[2])}")
    try:
        solver = text_format.Parse(text, _solver_class()(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise SpecError(f"not a valid Caffe solver: {error}") from None
    values = {f.name: list(v) if f.name in _REPEATED else v for f, v in solver.ListFields()}
    return values, [name for name in _top_level_names(text) if name not in _FIELDS]


def _solver_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="solver.proto", syntax="proto2")
    enum, message = file.enum_type.add(name="SolverType"), file.message_type.add(name="Solver")
    for number, name in enumerate(SOLVER_TYPES):
        enum.value.add(name=name, number=number)
    for number, (name, kind) in enumerate(_FIELDS.items(), 1):
        label = _Field.LABEL_REPEATED if name in _REPEATED else _Field.LABEL_OPTIONAL
        type_name = ".SolverType" if kind == _Field.TYPE_ENUM else None
        message.field.add(name=name, number=number, type=kind, label=label, type_name=type_name)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Solver"))


def _top_level_names(text: str) -> dict[str, None]:
    tokens: Any = text_format.Tokenizer(text.splitlines())
    names: dict[str, None] = {}
    depth, before = 0, ""
    while not tokens.AtEnd():
        if depth == 0 and tokens.token in (":", "{", "<") and before != ":":
            names[before] = None
        depth += (tokens.token in ("{", "<")) - (tokens.token in ("}", ">"))
        before = tokens.token
        tokens.NextToken()
    return names
