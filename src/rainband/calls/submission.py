"""A run made ready to send, after every check that needs no cluster and runs no user code."""

import ast
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rainband.errors import SpecError
from rainband.job import bundle, sources
from rainband.rpc import channels
from rainband.spec import RunSpec, limits
from rainband.spec.files import find_files
from rainband.v1 import control_pb2

T = TypeVar("T")

_REQUIRED = {"build_model": "an nn.Module", "train_data": "a dataset"}
_DYNAMIC = {"globals", "exec", "vars", "locals", "setattr"}


@dataclass(frozen=True)
class Submission:
    spec: RunSpec
    """With absolute paths."""
    bundle: bytes = field(repr=False)
    weights: Path | None
    """The file to send with it."""
    model_name: str = ""

    @classmethod
    def prepare(cls, spec: RunSpec) -> "Submission":
        key = "script" if spec.script else "model"
        model = _existing_file(key, spec.code_file)
        spec, weights = _with_weights(spec.replace({key: model}))
        spec = find_files(spec)
        if not spec.script:
            _check_model_file(model, spec)
        return cls(spec, bundle.pack(model), weights)

    @classmethod
    def of_model(cls, name: str, defaults: RunSpec, spec: RunSpec) -> "Submission":
        """A run of a registered model, whose code and weights the coordinator has."""
        spec, weights = (spec, None) if spec.weights == defaults.weights else _with_weights(spec)
        return cls(spec, b"", weights, name)

    @property
    def size(self) -> int:
        return len(self.bundle) + (self.weights.stat().st_size if self.weights else 0)

    @property
    def bundle_digest(self) -> str:
        return hashlib.sha256(self.bundle).hexdigest()

    def header(self, idempotency_key: str) -> control_pb2.Submission:
        return control_pb2.Submission(
            spec_json=self.spec.to_submission(),
            idempotency_key=idempotency_key,
            weights_size=self.size - len(self.bundle),
            model_name=self.model_name,
        )

    def requests(self, message: Callable[..., T], header: object) -> Iterator[T]:
        """The header and then the files, each chunk in a `message` of its own."""
        yield message(header=header)
        for start in range(0, len(self.bundle), channels.CHUNK_BYTES):
            yield message(bundle=self.bundle[start : start + channels.CHUNK_BYTES])
        if self.weights:
            with self.weights.open("rb") as file:
                while chunk := file.read(channels.CHUNK_BYTES):
                    yield message(weights=chunk)


def _with_weights(spec: RunSpec) -> tuple[RunSpec, Path | None]:
    weights = _existing_file("weights", spec.weights_file) if spec.weights_file else None
    spec = spec.replace({"weights": weights or spec.weights})
    limits.check_spec_size(spec.to_json())
    limits.check_numbers(spec.to_dict())
    return spec, weights


def _existing_file(key: str, written: str) -> Path:
    path = Path(os.path.expanduser(written))  # noqa: PTH111 (pathlib's raises for `~nobody`)
    try:
        # The file itself may be a link, and it is the link's name that the user chose.
        path = path.parent.resolve() / path.name
        if path.is_file():
            with path.open("rb") as file:
                fault = None if file.read(1) else f"{path} is empty"
        else:
            fault = f"there is no file {path}"
    except OSError as error:
        fault = f"it cannot be read: {error.strerror}"
    if fault:
        message = f"{key} is {written}; {fault}"
        raise SpecError(message, [(key, message)])
    return path


def _check_model_file(path: Path, spec: RunSpec) -> None:
    try:
        tree = sources.parse(path)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        code = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise SpecError(f"{path}{line}: {error.msg}{code}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not a Python file: {error}") from None

    bound = set(_names_bound(tree))
    missing = [
        f"{name}(), which returns {returns}"
        for name, returns in _REQUIRED.items()
        if not bound & {name, "build_trainer", "*"}
    ]
    if missing:
        raise SpecError(f"{path} must define {', and '.join(missing)}")
    surely = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    surely |= {
        alias.asname or alias.name
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    spec.solver.check_overrides("build_optimizer" in surely, "build_scheduler" in surely)


def _names_bound(tree: ast.Module) -> Iterator[str]:
    """Every name that the module might bind, with "*" where reading it cannot tell."""
    for node in ast.walk(tree):
        match node:
            case ast.Global():
                yield from node.names
            case ast.Call(func=ast.Name(id=name)) if name in _DYNAMIC:
                yield "*"
    unread: list[ast.AST] = [tree]
    while unread:
        match node := unread.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield "*" if node.name == "__getattr__" else node.name
            case ast.alias():
                yield node.asname or node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case _:
                unread.extend(ast.iter_child_nodes(node))
