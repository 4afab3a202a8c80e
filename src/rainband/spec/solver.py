"""The optimizer, the learning-rate policy and clipping."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from rainband.spec import messages
from rainband.spec.aims import Plateau
from rainband.spec.messages import Problem
from rainband.spec.scalars import Number, Whole, number, one_of, whole
from rainband.spec.section import Parent

SolverType = Literal["sgd", "nesterov", "adam", "adamw", "adagrad", "adadelta", "rmsprop"]
Policy = Literal["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine"]


class _Optimizer(NamedTuple):
    torch_class: str
    defaults: Mapping[str, object]
    """The keys that apply, with PyTorch's defaults."""


_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_OPTIMIZERS = {
    "sgd": _Optimizer("SGD", {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0}),
    # PyTorch has no default here: it refuses Nesterov without momentum.
    "nesterov": _Optimizer("SGD", {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.0}),
    "adam": _Optimizer("Adam", _ADAM),
    "adamw": _Optimizer("AdamW", _ADAM | {"weight_decay": 1e-2}),
    "adagrad": _Optimizer("Adagrad", {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0.0}),
    "adadelta": _Optimizer("Adadelta", {"lr": 1.0, "decay": 0.9, "eps": 1e-6, "weight_decay": 0.0}),
    "rmsprop": _Optimizer(
        "RMSprop", {"lr": 1e-2, "decay": 0.99, "eps": 1e-8, "momentum": 0.0, "weight_decay": 0.0}
    ),
}
_DECAY_IN_TORCH = {"adadelta": "rho", "rmsprop": "alpha"}
_OPTIMIZER_KEYS = ("lr", "momentum", "weight_decay", "betas", "eps", "decay")

_POLICIES: dict[str, tuple[str, ...]] = {
    "fixed": (),
    "step": ("gamma", "step_size"),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "multistep": ("gamma", "step_values"),
    "poly": ("power",),
    "sigmoid": ("gamma", "step_size"),
    "cosine": (),
}
_POLICY_KEYS = ("gamma", "power", "step_size", "step_values")

_LARGEST_FACTOR = 1e30
"""Where a growing rate stops, so that it still fits in a 32-bit float."""


def _betas(value: object) -> tuple[float, ...]:
    if isinstance(value, list | tuple) and len(value) == 2:
        betas = tuple(number(beta) for beta in value)
        if all(0 <= beta < 1 for beta in betas):
            return betas
    raise ValueError("it must be two numbers, each at least 0 and below 1, such as [0.9, 0.999]")


def _step_values(value: object) -> tuple[int, ...]:
    advice = "it must be a list of steps, each a whole number from 0, such as [1000, 2000]"
    try:
        steps = tuple(map(whole, value if isinstance(value, list | tuple) else [value]))
    except ValueError:
        raise ValueError(advice) from None
    if not steps or min(steps) < 0:
        raise ValueError(advice)
    return steps


def idle_solver_keys(keys: Mapping[str, object]) -> set[str]:
    """Those among `keys` that belong to other optimizers or policies than the ones it names."""
    optimizer = _OPTIMIZERS.get(messages.fold(str(keys.get("type") or "adam")))
    policy = _POLICIES.get(messages.fold(str(keys.get("lr_policy") or "fixed")))
    if optimizer is None or policy is None:
        return set()
    return keys.keys() & {*_OPTIMIZER_KEYS, *_POLICY_KEYS} - {*optimizer.defaults, *policy}


def beside_own(key: str, name: str) -> Problem:
    """With a key of the solver, where the loop keeps its own optimizer under that name."""
    way = "keep a ReduceLROnPlateau" if key == "plateau" else "step run.optimizer"
    return f"solver.{key}", (
        f"solver.{key} would have no effect, because the loop keeps its own optimizer as {name}; "
        f"remove it, or {way} instead"
    )


def _power(base: float, exponent: float) -> float:
    try:
        return min(math.pow(base, exponent), _LARGEST_FACTOR)
    except OverflowError:
        return _LARGEST_FACTOR


class Solver(Parent):
    """How gradients become updates.

    A key that was not given is None. That is how a key which the model file would override is
    told from a default, even after the spec has crossed the network.
    """

    prefix: ClassVar[str] = "solver"

    type: Annotated[SolverType, one_of(_OPTIMIZERS)] | None = Field(
        default=None, description="The optimizer. adam by default."
    )
    lr: Number | None = Field(default=None, ge=0, description="The base learning rate.")
    momentum: Number | None = Field(
        default=None, ge=0, lt=1, description="Momentum, for sgd, nesterov and rmsprop."
    )
    weight_decay: Number | None = Field(
        default=None, ge=0, description="The L2 penalty, or for adamw the decoupled decay."
    )
    betas: Annotated[tuple[float, float], BeforeValidator(_betas)] | None = Field(
        default=None, description="The decay of the two running moments, for adam and adamw."
    )
    eps: Number | None = Field(
        default=None, gt=0, description="Added to the denominator of an adaptive optimizer."
    )
    decay: Number | None = Field(
        default=None, ge=0, le=1, description="RMSprop's alpha, or Adadelta's rho."
    )
    lr_policy: Annotated[Policy, one_of(_POLICIES)] | None = Field(
        default=None, description="How the rate changes with the step. fixed by default."
    )
    gamma: Number | None = Field(
        default=None, description="The factor in the step, exp, inv, multistep or sigmoid policy."
    )
    power: Number | None = Field(
        default=None, ge=0, description="The exponent in the inv or poly policy."
    )
    step_size: Whole | None = Field(
        default=None, ge=1, description="Steps between drops for step; the midpoint for sigmoid."
    )
    step_values: Annotated[tuple[int, ...], BeforeValidator(_step_values)] | None = Field(
        default=None, description="The steps at which the multistep policy drops the rate."
    )
    warmup_steps: Whole = Field(
        default=0, ge=0, description="Steps over which the rate rises linearly to its full value."
    )
    plateau: Plateau | None = Field(
        default=None, description="Lower the rate when evaluations stop improving."
    )
    clip_norm: Number | None = Field(
        default=None, gt=0, description="Scale the gradient down to at most this global norm."
    )
    clip_value: Number | None = Field(
        default=None, gt=0, description="Clamp each element of the gradient to this magnitude."
    )

    def optimizer(self) -> tuple[str, dict[str, Any]]:
        """The name of the `torch.optim` class, and the keyword arguments to build it with."""
        kind = self.type or "adam"
        torch_class, defaults = _OPTIMIZERS[kind]
        arguments = {**defaults, **self._given(*_OPTIMIZER_KEYS)}
        if kind in _DECAY_IN_TORCH:
            arguments[_DECAY_IN_TORCH[kind]] = arguments.pop("decay")
        if torch_class == "SGD":
            arguments["nesterov"] = kind == "nesterov"
        return torch_class, arguments

    def rate_factor(self, step: int, total_steps: int) -> float:
        """The policy's rate at `step`, from 0, divided by the base rate. Warm-up is not in it."""
        # Validation has made sure that the chosen policy's keys are all given.
        gamma, power, size = self.gamma or 0.0, self.power or 0.0, self.step_size or 1
        progress = min(step / max(total_steps, 1), 1.0)
        match self.lr_policy:
            case "fixed" | None:
                return 1.0
            case "step":
                return _power(gamma, step // size)
            case "exp":
                return _power(gamma, step)
            case "inv":
                return _power(1 + gamma * step, -power)
            case "multistep":
                return _power(gamma, sum(drop <= step for drop in self.step_values or ()))
            case "poly":
                return _power(1 - progress, power)
            case "sigmoid":
                x = gamma * (step - size)
                # Either form is exact; each is used on the side where its exponential is small.
                return 1 / (1 + math.exp(-x)) if x >= 0 else math.exp(x) / (1 + math.exp(x))
            case "cosine":
                return (1 + math.cos(math.pi * progress)) / 2

    def warmup_factor(self, step: int) -> float:
        """The share of the rate that warm-up allows at `step`, from 0."""
        return min(1.0, (step + 1) / self.warmup_steps) if self.warmup_steps else 1.0

    def check_overrides(self, own_optimizer: bool, own_scheduler: bool, function: str = "") -> None:
        """Refuse keys that the model file's `build_optimizer` or `build_scheduler` would ignore.

        `function` is the one that it has in their place, if it has.
        """
        owners: dict[str, str] = {}
        if own_optimizer:
            keys = self._given("type", *_OPTIMIZER_KEYS)
            owners |= dict.fromkeys(keys, function or "build_optimizer")
        if own_scheduler:
            keys = self._given("lr_policy", *_POLICY_KEYS)
            owners |= dict.fromkeys(keys, function or "build_scheduler")
        problems = []
        for key, owner in owners.items():
            sentence = (
                f"solver.{key} would have no effect, because the model file defines {owner}; "
                f"remove it, or set params.{key} and read it from {owner}'s params argument"
            )
            problems.append((f"solver.{key}", sentence))
        if problems:
            raise messages.refuse(problems)

    def chosen_keys(self) -> list[str]:
        """Those that shape the spec's own optimizer and its rate, and that somebody has chosen.

        The values need not be valid. A spec that has all of Adam's keys has had its defaults
        written out, so there only those that differ count.
        """
        unchosen: dict[str, object] = {"lr_policy": "fixed", "warmup_steps": 0}
        if self._given("type", *_ADAM).keys() == {"type", *_ADAM}:
            unchosen |= {"type": "adam", **_ADAM}
        keys = "type", *_OPTIMIZER_KEYS, "lr_policy", *_POLICY_KEYS, "warmup_steps", "plateau"
        return [key for key, value in self._given(*keys).items() if value != unchosen.get(key)]

    def with_defaults(self, own_optimizer: bool = False, own_scheduler: bool = False) -> "Solver":
        """A copy with the defaults written out, except where the model file decides instead."""
        defaults: dict[str, object] = {}
        if not own_optimizer:
            defaults |= {"type": "adam", **_OPTIMIZERS[self.type or "adam"].defaults}
        if not own_scheduler:
            defaults["lr_policy"] = "fixed"
        return Solver.model_validate(defaults | self._given(*Solver.model_fields))

    def _given(self, *keys: str) -> dict[str, object]:
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    def _conflicts(self) -> Iterator[Problem]:
        yield from self._optimizer_conflicts()
        yield from self._policy_conflicts()

    def _optimizer_conflicts(self) -> Iterator[Problem]:
        chosen = f"solver.type {self.type or 'adam (the default)'}"
        for key in self._given(*_OPTIMIZER_KEYS):
            owners = [name for name, entry in _OPTIMIZERS.items() if key in entry.defaults]
            if (self.type or "adam") not in owners:
                yield messages.misplaced(f"solver.{key}", chosen, owners)
        if self.type == "nesterov" and self.momentum == 0:
            yield messages.bad_value("solver.momentum", 0, "it must be above 0 for nesterov")

    def _policy_conflicts(self) -> Iterator[Problem]:
        policy = self.lr_policy or "fixed"
        chosen = f"solver.lr_policy {self.lr_policy or 'fixed (the default)'}"
        for key in _POLICY_KEYS:
            owners = [name for name, keys in _POLICIES.items() if key in keys]
            given = getattr(self, key) is not None
            if given and policy not in owners:
                yield messages.misplaced(f"solver.{key}", chosen, owners)
            elif policy in owners and not given:
                yield f"solver.{key}", f"solver.{key} is missing; {chosen} needs it"
        # A sigmoid falls only with a negative gamma. Elsewhere one would make the rate negative.
        takes_any_sign = policy == "sigmoid" or "gamma" not in _POLICIES[policy]
        if self.gamma is not None and self.gamma < 0 and not takes_any_sign:
            advice = f"it must be at least 0 for {chosen}"
            yield messages.bad_value("solver.gamma", self.gamma, advice)
