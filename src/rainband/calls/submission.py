"""A run made ready to send, after every check that needs no cluster and runs no user code."""

import atexit
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from rainband import stores
from rainband.calls.project.neighbours import pack_with_neighbours
from rainband.calls.project.sorting import survey
from rainband.errors import SpecError
from rainband.job import bundle
from rainband.job.code_checks import check_model_file, check_script, check_torchrun_script
from rainband.job.requirements import fixed_among, unmet
from rainband.job.secrets import from_environment
from rainband.job.sources import find_sources
from rainband.node.machine import installed_packages
from rainband.rpc import channels
from rainband.spec import RunSpec, limits
from rainband.spec.files import Source, check_same_code, find_files, make_spec
from rainband.text import listed
from rainband.v1 import control_pb2

T = TypeVar("T")


@dataclass(frozen=True)
class Submission:
    spec: RunSpec
    """With absolute paths."""
    bundle: bytes = field(repr=False)
    weights: Path | None
    """The file to send with it."""
    model_name: str = ""
    left_out: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What stays behind, and why."""

    @classmethod
    def of(
        cls,
        source: "Source | Submission",
        keys: Mapping[str, object],
        find_model: Callable[[str], Mapping[str, object]],
    ) -> "Submission":
        """`find_model` gives the spec of a registered model, if the source is the name of one."""
        if isinstance(source, Submission):
            return source
        if isinstance(source, str) and not (
            limits.looks_like_a_file(source) or os.path.isfile(source)  # noqa: PTH113
        ):
            defaults = RunSpec.from_dict(find_model(source))
            if defaults.secrets and "secrets" not in keys:  # its author must not choose them
                flags = " ".join(f"--secret {name}" for name in defaults.secrets)
                raise SpecError(f"{source} needs secrets; to give it yours, add {flags}")
            return cls.of_model(source, defaults, make_spec(defaults, keys))
        return cls.prepare(make_spec(source, keys))

    @classmethod
    def prepare(cls, spec: RunSpec) -> "Submission":
        key = spec.code_key
        code = _existing_file(key, spec.code_file)
        spec, weights = _with_weights(spec.replace({key: code}))
        spec = find_files(spec)
        if spec.model:
            check_model_file(code, spec)
        if spec.project:
            contents = survey(spec.project, code)
            packed = bundle.pack_project(Path(spec.project.root), contents.files)
            travelling, left_out = list(contents.files.values()), contents.left_out
        else:
            travelling, (packed, left_out) = [], pack_with_neighbours(code)
        if spec.script:
            check_script(code, travelling or find_sources(code))
        elif spec.torchrun:
            check_torchrun_script(code, travelling or find_sources(code))
        return cls(spec, packed, weights, left_out=left_out)

    @classmethod
    def of_model(cls, name: str, defaults: RunSpec, spec: RunSpec) -> "Submission":
        """A run of a registered model, whose code and weights the coordinator has."""
        check_same_code(name, defaults, spec)
        spec, weights = (spec, None) if spec.weights == defaults.weights else _with_weights(spec)
        return cls(spec, b"", weights, name)

    @property
    def size(self) -> int:
        return len(self.bundle) + (self.weights.stat().st_size if self.weights else 0)

    @property
    def bundle_digest(self) -> str:
        """A registered model's name stands for its code, which the client never sees."""
        return hashlib.sha256(self.bundle or self.model_name.encode()).hexdigest()

    def secrets(self) -> dict[str, str]:
        return from_environment(self.spec.secrets or ())

    def header(self, idempotency_key: str) -> control_pb2.Submission:
        """It has no secrets yet, since a registered model gets none."""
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


def check_installed_here(spec: RunSpec) -> None:
    """For the embedded cluster, whose workers have what we have, and which no other can join."""
    fixed = fixed_among(spec.requires or ())
    if fixed and (lacks := unmet(fixed, installed_packages(), platform.python_version())):
        raise SpecError(
            f"the run requires {listed(lacks, most=10)}, which this Python lacks; "
            "install that here, or give the --address of a cluster that has it"
        )


def _with_weights(spec: RunSpec) -> tuple[RunSpec, Path | None]:
    weights = None
    if url := stores.url_in(spec.weights_file or ""):
        spec, weights = spec.replace({"weights": stores.shown(url)}), _downloaded(url)
    elif spec.weights_file:
        spec = spec.replace({"weights": (weights := _existing_file("weights", spec.weights_file))})
    limits.check_spec_size(spec.to_json())
    limits.check_numbers(spec.to_dict())
    return spec, weights


def _downloaded(url: str) -> Path:
    """With the submitter's credentials, so that the cluster needs none."""
    store, name = stores.locate(url)
    folder = tempfile.mkdtemp(prefix="rainband-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with stores.reaching(url, "read", SpecError):
        if store.isdir(name) and not store.isfile(name):
            raise SpecError(f"weights is {stores.shown(url)}, a folder; name the file in it")
        store.get_file(name, str(path := Path(folder, PurePosixPath(stores.shown(url)).name)))
    return path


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
