"""The run spec: the one validated model behind YAML, JSON, flags and the SDK."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from pydantic.functional_validators import ModelWrapValidatorHandler

from rainband.spec import messages
from rainband.spec.aims import EarlyStopping
from rainband.spec.code import (
    Arguments,
    Project,
    Requirements,
    SecretNames,
    Texts,
    Variables,
    placeholders,
)
from rainband.spec.json_text import parse_json
from rainband.spec.limits import MAX_SHARDS, MAX_WORKERS
from rainband.spec.messages import Problem
from rainband.spec.modes import MODE_KEYS, Mode, Synchronous, build_mode
from rainband.spec.overrides import DEFAULTED, Sections, join
from rainband.spec.params import copy_params
from rainband.spec.scalars import (
    LARGEST_INTEGER,
    Count,
    FilePath,
    Flag,
    Label,
    Number,
    Whole,
    count_or_auto,
    one_of,
)
from rainband.spec.section import Parent, Section
from rainband.spec.solver import Solver
from rainband.spec.yaml_text import format_yaml, parse_yaml

# What other tools call a key, where the nearest spelling would not lead to it.
_SYNONYMS = {
    "learning_rate": "solver.lr",
    "optimizer": "solver.type",
    "scheduler": "solver.lr_policy",
    "max_epochs": "epochs",
    "from": "continue_from",
    "environment": "env",
    "steps": "max_steps",
    "gradient_accumulation_steps": "batches_per_step",
    "accumulate_grad_batches": "batches_per_step",
}

FROM_RUN, FROM_COORDINATOR = "run:", "coordinator:"
"""How `weights` starts when it names another run, or a file in the coordinator's --weights-dir."""

CODE_KEYS = ("model", "script", "torchrun")
"""A spec has one of them, which says what kind of code it runs."""

_BEFORE_THE_CODE = {
    *("name", *CODE_KEYS, "args", "params", "project", "requires", "weights"),
    *("min_workers", "priority", "gpus_per_worker", "processes_per_worker", "threads"),
    *("skip", "max_restarts", "env", "secrets", "continue_from"),
}
"""The keys that are needed before any of the run's code has run."""

TORCHRUN_KEYS = {
    *("name", "torchrun", "args", "params", "project", "requires", "max_restarts"),
    *("workers", "priority", "gpus_per_worker", "processes_per_worker", "shards", "threads"),
    *("transport", "compression", "topk_fraction", "collect_stats", "env", "secrets"),
}
"""All that apply to a torchrun script, which decides the rest for itself."""
_DEFAULT_RESTARTS = 3

Compression = Literal["none", "bf16", "int8", "int4", "topk"]
Transport = Literal["auto", "network", "grpc"]


class Eval(Section):
    """Evaluation during the run. The whole held-out set is always evaluated at the end."""

    prefix: ClassVar[str] = "eval"

    interval: Whole = Field(
        default=100, ge=0, description="Steps between evaluations. 0 evaluates only at the end."
    )
    batches: Whole = Field(
        default=10, ge=1, description="How many held-out batches a periodic evaluation reads."
    )


class Checkpoint(Section):
    """How often the run's state is saved, and how much of it is kept."""

    prefix: ClassVar[str] = "checkpoint"

    interval: Whole | None = Field(
        default=None, ge=1, description="Steps between checkpoints. Every 60 seconds by default."
    )
    keep: Whole = Field(default=2, ge=1, description="How many of the newest checkpoints are kept.")
    resumable: Flag = Field(
        default=True, description="Keep a completed run's optimizer state, for more epochs."
    )


class RunSpec(Parent):
    """Everything that defines a run. It needs one of `model`, `script` and `torchrun`.

    A mistake raises `SpecError`.
    """

    name: Label | None = Field(default=None, description="A name for the run, shown in listings.")
    model: FilePath | None = Field(
        default=None,
        description="The path of the Python file that defines build_model and train_data.",
    )
    script: FilePath | None = Field(
        default=None, description="In place of model: a script that calls rainband.prepare."
    )
    torchrun: FilePath | None = Field(
        default=None, description="In place of model: a script for torchrun, to run unchanged."
    )
    args: Arguments | None = Field(default=None, description="The script's arguments.")
    project: Project | None = Field(
        default=None, description="A folder that travels whole, and is the working directory."
    )
    requires: Requirements | None = Field(
        default=None,
        description="Packages that workers install if they lack them, or files that list them. "
        "By default, those in a project's requirements.txt or pyproject.toml.",
    )
    env: Variables | None = Field(default=None, description="Variables for the run's code.")
    secrets: SecretNames | None = Field(
        default=None,
        description="More of those, by name alone. Each value comes from the submitter's "
        "environment, and is shown nowhere.",
    )
    skip: Texts | None = Field(
        default=None, description="A framework's hooks, callbacks and settings to train without."
    )
    params: Annotated[dict[str, Any], BeforeValidator(copy_params)] = Field(
        default_factory=dict, description="Settings of your own, passed to the model file."
    )
    mode: Annotated[Mode, Field(discriminator="type"), BeforeValidator(build_mode)] = Field(
        default_factory=Synchronous, description="How the workers combine what they learn."
    )
    workers: Whole = Field(
        default=1, ge=1, le=MAX_WORKERS, description="The most workers that the run may use."
    )
    min_workers: Whole = Field(default=1, ge=1, description="With fewer workers, the run waits.")
    max_restarts: Whole | None = Field(
        default=None,
        ge=0,
        description="How often a torchrun script is started again with no progress in between. "
        f"By default, {_DEFAULT_RESTARTS}.",
    )
    priority: Whole = Field(
        default=0,
        ge=-100,
        le=100,
        description="On a shared cluster, runs with a higher one get their workers first.",
    )
    gpus_per_worker: Annotated[Count | None, count_or_auto(0)] = Field(
        default=None,
        description="So many GPUs of one machine are one worker, or with auto all that it gives "
        "the run. By default, 1 where the worker has a GPU.",
    )
    processes_per_worker: Annotated[Count | None, count_or_auto(1)] = Field(
        default=None, description="The same for any devices. By default, as gpus_per_worker."
    )
    shards: Whole | None = Field(
        default=None,
        ge=1,
        le=MAX_SHARDS,
        description="The most parameter servers to use. By default, chosen from the model's size.",
    )
    threads: Whole | None = Field(
        default=None,
        ge=1,
        description="Compute threads of each worker. By default, shared out from the CPUs.",
    )
    batch_size: Whole = Field(default=64, ge=1, description="Samples in a batch, on one worker.")
    batches_per_step: Whole | None = Field(
        default=None,
        ge=1,
        le=MAX_WORKERS,
        description="The batches in a step, however many workers compute them. "
        "By default, one for each process of each worker.",
    )
    micro_batch_size: Whole | None = Field(
        default=None, ge=1, description="Compute each batch in micro-batches of this many samples."
    )
    epochs: Whole | None = Field(
        default=None, ge=1, description="Passes over the data. 1 if max_steps is not given either."
    )
    max_steps: Whole | None = Field(
        default=None, ge=1, description="End after this many steps, unless epochs ends it first."
    )
    shuffle: Flag = Field(default=True, description="Put the samples in a new order each epoch.")
    drop_last: Flag = Field(default=False, description="Leave out an epoch's short last batch.")
    seed: Whole = Field(
        default=0,
        ge=0,
        le=LARGEST_INTEGER,
        description="Seeds the initial weights and the order of the samples.",
    )
    solver: Solver = Field(
        default_factory=Solver, description="The optimizer, the rate policy and clipping."
    )
    eval: Eval = Field(default_factory=Eval, description="Evaluation during the run.")
    checkpoint: Checkpoint = Field(default_factory=Checkpoint, description="Saving the run.")
    early_stopping: EarlyStopping | None = Field(
        default=None, description="End the run when a metric stops improving."
    )
    weights: FilePath | None = Field(
        default=None,
        description="Starting weights: a safetensors file or a PyTorch state dict, or its URL. On "
        "a cluster, also run:RUN, run:RUN@STEP or coordinator:PATH.",
    )
    continue_from: FilePath | None = Field(
        default=None,
        description="RUN or RUN@STEP: start with that checkpoint's weights, optimizer, kept state "
        "and place in the data. It goes before weights.",
    )
    transport: Annotated[Transport, one_of(get_args(Transport))] = Field(
        default="auto",
        description="auto uses shared memory on one host, and a direct lane wherever one can be "
        "dialled. network uses only the lane, and grpc neither.",
    )
    compression: Annotated[Compression, one_of(get_args(Compression))] = Field(
        default="none", description="A lossy encoding of pushes and of what comes back."
    )
    topk_fraction: Number = Field(
        default=0.01, gt=0, le=0.25, description="The share of a push's values that topk sends."
    )
    prefetch: Whole = Field(
        default=2, ge=0, le=64, description="Batches that a worker loads ahead. 0 is none."
    )
    loader_workers: Whole = Field(
        default=0, ge=0, le=64, description="Processes that load batches for each worker."
    )
    precision: Annotated[Literal["fp32", "bf16"], one_of(("fp32", "bf16"))] = Field(
        default="fp32", description="bf16 computes under autocast; the weights keep their dtype."
    )
    compile: Flag = Field(default=False, description="Run the model through torch.compile.")
    collect_stats: Flag = Field(
        default=False, description="Record where the time goes, for `rainband stats`."
    )

    _defaulted: list[str] = PrivateAttr(default_factory=list)
    """The dotted keys that nobody set, of those whose default is not None."""

    if TYPE_CHECKING:
        # The constructor takes more than the fields' own types: mode="elastic", model=Path(...).
        def __init__(self, /, **keys: object) -> None: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunSpec) and vars(self) == vars(other)

    @property
    def code_key(self) -> str:
        """The one of `CODE_KEYS` that is given."""
        return next((key for key in CODE_KEYS if getattr(self, key)), "model")

    @property
    def code_file(self) -> str:
        """The model file, or the script."""
        return getattr(self, self.code_key) or ""

    @property
    def weights_file(self) -> str | None:
        """`weights`, unless the starting weights are some that the cluster has."""
        on_cluster = self.weights and self.weights.startswith((FROM_RUN, FROM_COORDINATOR))
        return None if on_cluster or self.continue_from else self.weights

    @property
    def step_batches(self) -> int:
        """`batches_per_step`, or its default."""
        return self.batches_per_step or self.processes

    @property
    def group_size(self) -> Count:
        """How many processes of one machine are one worker."""
        return self.processes_per_worker or self.gpus_per_worker or 1

    @property
    def processes(self) -> int:
        """The most that the run may use, each of which takes one attached worker."""
        return self.processes_of(self.workers)

    def processes_of(self, workers: int) -> int:
        """With `auto`, `workers` and `min_workers` count processes themselves."""
        return workers * (1 if self.group_size == "auto" else self.group_size)

    def applies(self, key: str) -> bool:
        """False for a dotted key that a torchrun script decides for itself."""
        return not self.torchrun or key.partition(".")[0] in TORCHRUN_KEYS

    def replace(self, overrides: Mapping[str, object]) -> "RunSpec":
        """A validated copy with some dotted keys changed: `spec.replace({"solver.lr": 0.1})`."""
        return self.from_dict(SECTIONS.override(self._tree(), SECTIONS.settings(overrides)))

    def over(self, code_keys: Mapping[str, object]) -> "RunSpec":
        """With the keys that the run's code gives, in the place of those that nobody has set."""
        if not (settings := SECTIONS.settings(code_keys)):
            return self
        for key in sorted({path[0] for path in settings} & _BEFORE_THE_CODE):
            advice = "is needed before the code runs, so give it in the spec or with a flag"
            raise messages.refuse([(key, f"{key} {advice}")])
        # The code's `workers` is part of its recipe, which the spec's must not change.
        if settings.get(("batches_per_step",)) is None and ("workers",) in settings:
            own = self.replace({"workers": settings["workers",], "min_workers": 1})
            settings["batches_per_step",] = own.workers
        given = {
            path: value
            for path, value, _ in self.leaves()
            if value is not None and join(path) not in self._defaulted
        }
        if self.epochs or self.max_steps:  # they are one length, which the code must not cut short
            given |= {("epochs",): self.epochs, ("max_steps",): self.max_steps}
        return self.from_dict(SECTIONS.override(SECTIONS.lay({}, settings), given))

    def with_defaults(self, own_optimizer: bool = False, own_scheduler: bool = False) -> "RunSpec":
        """The same run with its defaults written out.

        The arguments say whether the model file defines `build_optimizer` and `build_scheduler`,
        whose keys stay unset. So do those that depend on the cluster, such as `shards`.
        """
        if self.torchrun:
            restarts = _DEFAULT_RESTARTS if self.max_restarts is None else self.max_restarts
            return self.replace(self._of_ranks | {"max_restarts": restarts, DEFAULTED: []})
        epochs = 1 if self.epochs is None and self.max_steps is None else self.epochs
        solver = self.solver.with_defaults(own_optimizer, own_scheduler)
        keys = {"epochs": epochs, "batches_per_step": self.step_batches, "solver": solver}
        return self.replace(keys | {DEFAULTED: []})

    def to_dict(self) -> dict[str, Any]:
        """Every key as plain JSON data, with None for those that are not set."""
        data = self.model_dump()
        solver = data["solver"].items()
        data["solver"] = {key: list(v) if isinstance(v, tuple) else v for key, v in solver}
        return data

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def to_submission(self) -> str:
        """As JSON that also says which keys nobody set, so that the run's code may set them."""
        return json.dumps(self._tree())

    def to_yaml(self) -> str:
        """The text of a spec file, without the keys that are not set or do not apply."""
        data = _without_unset({k: v for k, v in self.to_dict().items() if self.applies(k)})
        sections = {name: _without_unset(data[name]) for name in SECTIONS.sections if name in data}
        return format_yaml(data | sections)

    @classmethod
    def from_dict(cls, data: object) -> "RunSpec":
        return cls.model_validate(data)

    @classmethod
    def from_json(cls, text: str) -> "RunSpec":
        return cls.from_dict(parse_json(text.lstrip("\ufeff")))

    @classmethod
    def from_yaml(cls, text: str) -> "RunSpec":
        return cls.from_dict(parse_yaml(text))

    @property
    def _of_ranks(self) -> dict[str, object]:
        """A torchrun script needs all of its workers, and its servers only sum."""
        return {"min_workers": self.workers, "mode": Synchronous(optimizer_on="workers")}

    def _tree(self) -> dict[str, Any]:
        return self.to_dict() | ({DEFAULTED: self._defaulted} if self._defaulted else {})

    @model_validator(mode="wrap")
    @classmethod
    def _note_defaults(
        cls, data: object, handler: ModelWrapValidatorHandler["RunSpec"]
    ) -> "RunSpec":
        if not isinstance(data, Mapping):
            return handler(data)
        listed = data.get(DEFAULTED)
        spec = handler({key: value for key, value in data.items() if key != DEFAULTED})
        spec._defaulted = [
            join(path)
            for path, value, is_set in spec.leaves()
            if not isinstance(value, dict | None)
            if not is_set or (isinstance(listed, list) and join(path) in listed)
        ]
        if problems := list(spec._left_to_torchrun_script()):
            raise messages.refuse(problems)
        return spec

    @classmethod
    def _prepare(cls, data: Mapping[Any, object]) -> dict[Any, Any]:
        return SECTIONS.expand(data)

    @classmethod
    def _unknown(cls, key: object) -> Problem:
        if messages.fold(str(key)) == "sweep":
            return "sweep", "the key sweep makes this a sweep; start it with rainband sweep"
        known = dict(_SYNONYMS)
        for section, names in SECTIONS.sections.items():
            for name in names:
                known.setdefault(name, f"{section}.{name}")
                known[f"{section}.{name}"] = f"{section}.{name}"
        known |= {name: name for name in cls.model_fields}
        return messages.unknown_key("", key, known, cls.model_fields)

    def _conflicts(self) -> Iterator[Problem]:
        if not self.code_file:
            description = type(self).model_fields["model"].description
            yield "model", f"model is required. {description}"
        if others := [key for key in CODE_KEYS if getattr(self, key)][1:]:
            yield others[0], f"{self.code_key} and {others[0]} are both given; keep one"
        elif self.max_restarts is not None and not self.torchrun:
            advice = "it is for a torchrun script; any other run goes on without a restart"
            yield messages.bad_value("max_restarts", self.max_restarts, advice)
        if self.args and not (self.script or self.torchrun):
            advice = "it is for a script; add --script or --torchrun"
            yield messages.bad_value("args", self.args, advice)
        for name in (name for name in placeholders(self.args or []) if name not in self.params):
            yield "args", f"args has {{params.{name}}}, but params.{name} is not set"
        for name in (name for name in self.secrets or () if name in (self.env or ())):
            yield "env", f"{name} is both in env and in secrets; take it out of env"
        if self.min_workers > self.workers:
            advice = f"it must be at most workers, which is {self.workers}"
            yield messages.bad_value("min_workers", self.min_workers, advice)
        yield from self._unfit_for_groups()
        if self.compression != "none" and getattr(self.mode, "deterministic", False):
            advice = "what it rounds away stays with each worker, so deterministic needs none"
            yield messages.bad_value("compression", self.compression, advice)
        if (self.early_stopping or self.solver.plateau) and not self.eval.interval:
            key = "early_stopping" if self.early_stopping else "solver.plateau"
            advice = f"{key} needs evaluations during the run"
            yield messages.bad_value("eval.interval", 0, advice)
        if self.compression != "topk" and self.topk_fraction != 0.01:
            advice = f"it applies to compression topk, not {self.compression}"
            yield messages.bad_value("topk_fraction", self.topk_fraction, advice)

    def _unfit_for_groups(self) -> Iterator[Problem]:
        size, mode = self.group_size, self.mode
        key = "processes_per_worker" if self.processes_per_worker else "gpus_per_worker"
        if self.gpus_per_worker and self.gpus_per_worker != size:
            advice = f"each process has one GPU, and gpus_per_worker is {self.gpus_per_worker}"
        elif size == 1:
            return
        elif self.processes > MAX_WORKERS:
            advice = f"a run may have {MAX_WORKERS:,} processes in all"
        elif self.torchrun and size == "auto":
            advice = "a torchrun script has as many ranks on each machine, so give their number"
        elif getattr(mode, "deterministic", False):
            advice = "the bits of a sum would depend on the groups, so deterministic needs 1"
        elif mode.resolved(1).type == "downpour" or getattr(mode, "optimizer_on", "") == "servers":
            advice = "a group steps its own optimizer, which this mode has on the servers"
        else:
            return
        yield messages.bad_value(key, size, advice)

    def _left_to_torchrun_script(self) -> Iterator[Problem]:
        """`batch_size: 64` is refused too, but in a stored spec, which writes every default out."""
        if not self.torchrun:
            return
        leaves = (path for path, value, _ in self.leaves() if value is not None)
        given = {
            path[0] for path in leaves if self._defaulted and join(path) not in self._defaulted
        }
        for key, field in type(self).model_fields.items():
            value, default = getattr(self, key), field.get_default(call_default_factory=True)
            if self.applies(key):
                continue
            if key in self._of_ranks:
                is_idle = value not in (default, self._of_ranks[key])
                advice = "it needs all of its workers, and keeps them in step itself"
            else:
                is_idle = value != default or key in given
                advice = "leave that to the script, whose own arguments go after --"
            if is_idle:
                yield key, f"{key} does not apply to a torchrun script; {advice}"


def split_step(reference: str) -> tuple[str, int | None]:
    """Of RUN@STEP, or of RUN alone."""
    found = re.fullmatch(r"(.+)@(\d[\d,_]{0,18})", reference, re.ASCII)
    return (found[1], int(re.sub(r"\D", "", found[2]))) if found else (reference, None)


def _without_unset(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


SECTIONS = Sections(
    RunSpec.model_fields,
    {
        "mode": MODE_KEYS,
        "solver": Solver.model_fields,
        "eval": Eval.model_fields,
        "checkpoint": Checkpoint.model_fields,
        "early_stopping": EarlyStopping.model_fields,
        "project": Project.model_fields,
    },
    optional=["early_stopping", "project"],
)
