"""The public surface as lines of text, and the rule for which changes to them are compatible.

Each line is one fact, so an addition only adds lines. The exception is `X requires Y`, which asks
something of the user: such a line may go, but none may be added for an X that was released.
"""

import asyncio
import dataclasses
import inspect
import os
import pkgutil
import re
import typing
from contextlib import suppress
from importlib import import_module
from unittest import mock

import pydantic
import typer
from aiohttp import web

import rainband.cli.app
import rainband.v1
from rainband import spec
from rainband.spec.sweep import Settings as SweepKeys  # the only internal name in tests/compat
from rainband_coordinator.console.app import serving_console

MODULES = [
    "rainband",
    "rainband.cli",
    "rainband.client",
    "rainband.data",
    "rainband.errors",
    "rainband.handle",
    "rainband.hooks",
    "rainband.local",
    "rainband.records",
    "rainband.security",
    "rainband.spec",
    "rainband.stats",
    "rainband.sweep_handle",
    "rainband.training",
]
# These do not say where they were defined, and no `__all__` lists them.
ALIASES = {"rainband": ["data"], "rainband.records": ["EventKind", "Listener", "RunState"]}
# These take a connection, which only a client has.
INTERNAL = {
    "rainband.handle.Run()",
    "rainband.sweep_handle.Sweep()",
    "rainband.sweep_handle.read_sweep",
}
# These are between the services, which are all of one release.
INTERNAL_PROTOS = {"node", "shard"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__getitem__", "__len__"}
SPELLINGS = [
    ("mode", "sync", "mode.type"),
    ("mode", "async", "mode.type"),
    ("mode", "Elastic", "mode.type"),
    ("mode", {"syncFreq": 3}, "mode.sync_freq"),
    ("deterministic", True, "mode.deterministic"),
    ("solver", "sgd", "solver.type"),
    ("batch-size", "1_000", "batch_size"),
    ("shuffle", "off", "shuffle"),
]
SWEEP_SPELLINGS = [
    ("goal", "accuracy"),
    ("space", {"solver.lr": {"low": 0.001, "high": 0.1, "log": True}}),
    ("space", {"params": {"width": [1, 2]}}),
]


def breaks(released, today):
    """A sentence for each change that could break a user of the release."""
    released, today = set(released), set(today)
    lost = [line for line in released - today if " requires " not in line]
    demands = (line.partition(" requires ") for line in today - released)
    added = ["".join(parts) for parts in demands if parts[1] and parts[0] in released]
    return sorted([f"no longer so: {line}" for line in lost] + [f"new: {line}" for line in added])


def describe():
    return sorted({*sdk(), *commands(), *spec_keys(), *routes()})


# The SDK.


def sdk():
    for name in MODULES:
        yield from module_facts(import_module(name))
    for stub in pkgutil.iter_modules(rainband.v1.__path__):
        if stub.name.partition("_")[0] not in INTERNAL_PROTOS:
            yield f"rainband.v1.{stub.name}"


def module_facts(module):
    home = module.__name__
    own = [name for name, value in vars(module).items() if _home(value) == home]
    for name in [*getattr(module, "__all__", own), *ALIASES.get(home, ())]:
        if name[0] == "_" or (path := f"{home}.{name}") in INTERNAL:
            continue
        value = getattr(module, name)
        yield path
        if _home(value) in MODULES and _home(value) != home:
            yield f"{path} is defined in {_home(value)}"
        elif inspect.isclass(value):
            yield from _class_facts(path, value)
        elif inspect.isfunction(value):
            yield from _signature_facts(f"{path}()", value)
        else:
            yield from (f"{path} includes {choice!r}" for choice in _choices(value))


def _home(value):
    return getattr(value, "__module__", None)


def _class_facts(path, kind):
    for base in kind.__mro__[1:-1]:
        if _home(base) in ("builtins", *MODULES) or base.__name__ == "Dataset":
            yield f"{path} derives from {base.__name__}"
    ours = [base for base in kind.__mro__ if _home(base).split(".")[0] == _home(kind).split(".")[0]]
    has_keys = issubclass(kind, pydantic.BaseModel)  # `spec_keys` has those
    for base in ours:
        for name in vars(base):
            is_public = name[0] != "_" or name in PROTOCOL_METHODS
            if is_public and not (has_keys and name in ("model_config", "prefix")):
                yield from _member_facts(f"{path}.{name}", kind, name)
        if not has_keys:
            yield from (f"{path}.{name}" for name in _attributes(base) if name[0] != "_")
    has_constructor = any("__init__" in vars(base) for base in ours)
    if has_constructor and typing.Protocol not in kind.__bases__ and f"{path}()" not in INTERNAL:
        yield from _signature_facts(f"{path}()", kind.__init__)


def _attributes(kind):
    """Those that it declares, and those that its methods set."""
    yield from inspect.get_annotations(kind)
    if not dataclasses.is_dataclass(kind):
        yield from re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(kind))


def _member_facts(path, kind, name):
    yield path
    if inspect.isroutine(member := getattr(kind, name)):
        yield from _signature_facts(f"{path}()", member)


def _signature_facts(path, function):
    yield path
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters, start=1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes any {'keyword' if each.kind == each.VAR_KEYWORD else 'positional'}"
        elif each.name[0] != "_":
            if each.kind != each.KEYWORD_ONLY:
                yield f"{path} takes {each.name} in place {place}"
            if each.kind != each.POSITIONAL_ONLY:
                yield f"{path} takes {each.name} by name"
            if each.default is each.empty:
                yield f"{path} requires {each.name}"
            else:
                yield f"{path} has {each.name}={_shown(each.default)} by default"


def _shown(value):
    """300 and 300.0 are the same default."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


# The commands.


def commands():
    yield from command_facts("$ rainband", typer.main.get_command(rainband.cli.app.app))
    for name in ("coordinator", "ps", "worker"):
        # A service builds its command line as it starts, so it is caught just before it would run.
        with (
            mock.patch.object(typer.Typer, "__call__", autospec=True) as run,
            mock.patch("structlog.configure"),
            mock.patch.dict(os.environ),
        ):
            import_module(f"rainband_{name}.main").main()
        yield from command_facts(f"$ rainband-{name}", typer.main.get_command(run.call_args[0][0]))


def command_facts(path, command):
    yield path
    if getattr(command, "invoke_without_command", False):
        yield f"{path} runs without a subcommand"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        is_argument = each in arguments
        names = [f"argument {arguments.index(each) + 1}"] if is_argument else each.opts
        name = max(names, key=len)
        for spelling in [*names, *each.secondary_opts]:
            is_switch = getattr(each, "is_flag", False)
            yield f"{path} takes {spelling} {'alone' if is_switch else 'with a value'}"
        if each.required:
            yield f"{path} requires {name}"
        elif each.default is not None:
            yield f"{path} has {name}={each.default} by default"
        if each.multiple:
            yield f"{path} takes {name} repeatedly"
        for variable in [each.envvar] if isinstance(each.envvar, str) else each.envvar or ():
            yield f"{path} reads {name} from {variable}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_facts(f"{path} {name}", inner)


# The spec.


def spec_keys():
    yield from key_facts("spec", spec.RunSpec)
    yield from key_facts("spec.sweep", SweepKeys)
    for kind in _choices(spec.Solver.model_fields["type"].annotation):
        for key, value in spec.Solver(type=kind).with_defaults():
            if value is not None:
                yield f"spec.solver[{kind}] has {key}={_shown(value)} by default"
    for key, written, path in SPELLINGS:
        with suppress(rainband.SpecError):
            value = spec.RunSpec.from_dict({"model": "model.py", key: written}).to_dict()
            for part in path.split("."):
                value = value[part]
            yield f"spec reads {key}: {written!r} as {path}: {value!r}"
    for key, written in SWEEP_SPELLINGS:
        with suppress(rainband.SpecError):
            SweepKeys(**{"strategy": "random", "trials": 1, "space": {"seed": [1]}, key: written})
            yield f"spec.sweep reads {key}: {written!r}"


def key_facts(path, section):
    yield path
    for key, field in section.model_fields.items():
        yield f"{path}.{key}"
        yield from (f"{path}.{key} may be {choice!r}" for choice in _choices(field.annotation))
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            yield f"{path} requires {key}"
        elif not isinstance(default, pydantic.BaseModel):
            yield f"{path} has {key}={_shown(default)} by default"
        elif kind := getattr(default, "type", None):
            yield f"{path} has {key}={kind!r} by default"
        options = typing.get_args(field.annotation) or [field.annotation]
        inner = [each for each in options if hasattr(each, "model_fields")]
        for each in inner:
            which = f"[{each.model_fields['type'].default}]" if len(inner) > 1 else ""
            yield from key_facts(f"{path}.{key}{which}", each)


# The console.


def routes():
    async def start():
        stand_ins = [mock.Mock() for _ in inspect.signature(serving_console).parameters]
        async with serving_console(*stand_ins):
            pass

    # As with the services, it is stopped once it is built, and before it would listen.
    with (
        mock.patch.object(web.AppRunner, "__init__", side_effect=InterruptedError) as runner,
        suppress(InterruptedError),
    ):
        asyncio.run(start())
    for route in runner.call_args[0][0].router.routes():
        yield f"console {route.method} {re.sub(r'{.*?}', '*', route.resource.canonical)}"
