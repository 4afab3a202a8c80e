"""The `optimizer` parameter of SAS's deep learning actions, or its `mode` or `algorithm` alone.

The defaults are those of its Python client, DLPy.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rainband.convert.conversion import Conversion
from rainband.spec import messages
from rainband.spec.modes import MODES, mode_name
from rainband.spec.scalars import choose, number
from rainband.spec.section import respell

_T = TypeVar("_T")
_MODE = ("type", "alpha", "sync_freq")
_POLICY = ("learningRatePolicy", "gamma", "stepSize", "steps", "power")
_CLIPS = ("clipGradMax", "clipGradMin")
_ALGORITHM = ("method", "learningRate", "momentum", "beta1", "beta2", *_POLICY, *_CLIPS)
_SIZES = ("totalMiniBatchSize", "miniBatchSize")
_ELSEWHERE = {
    "regL1": "add the penalty in compute_loss",
    "dropout": "put nn.Dropout in the model",
    "dropoutInput": "put nn.Dropout in the model",
    "freezeLayersTo": "call requires_grad_(False) on those layers in build_model",
    "stagnation": "early_stopping.patience is alike, but counts evaluations",
    "snapshotFreq": "checkpoint.interval is alike, and counts steps",
}
_OPTIMIZER = ("mode", "algorithm", "maxEpochs", "regL2", "seed", *_SIZES, *_ELSEWHERE)
_SIGNS = ("optimizer", "mode", "algorithm", "learningRate", "maxEpochs", *_SIZES, *_MODE)
_METHODS = ("vanilla", "momentum", "adam", "lbfgs", "natgrad")
_POLICIES = ("fixed", "step", "multistep", "poly", "inv")


class _Block:
    """Keys in any spelling. Those that are never taken are the ones left out."""

    def __init__(self, data: Mapping[Any, object], names: Iterable[str], prefix: str = "") -> None:
        self._values = respell(data, names, prefix)
        self._spelled = dict(zip(self._values, data, strict=True))

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) not in (None, "")

    def take(self, key: str, default: Any = None) -> Any:
        value = self._values.pop(key, None)
        return default if value in (None, "") else value

    def read(self, key: str, reader: Callable[[object], _T], default: object) -> _T:
        value = self.take(key, default)
        try:
            return reader(value)
        except ValueError as error:
            raise messages.refuse(
                [messages.bad_value(self._spelled[key], value, str(error))]
            ) from None

    def split_off(self, keys: Iterable[str]) -> dict[Any, object]:
        """As they were spelled."""
        return {self._spelled[key]: self._values.pop(key) for key in keys if key in self._values}

    def is_on(self, key: str) -> bool:
        return key in self and self._values[key] not in (0, "0")

    def spelled(self, *keys: str) -> list[object]:
        return [self._spelled[key] for key in keys if key in self._spelled]

    @property
    def rest(self) -> list[object]:
        return self.spelled(*self._values)


def recognizes(data: Mapping[Any, object]) -> bool:
    return not respell(data, _SIGNS, "").keys().isdisjoint(_SIGNS)


def convert(data: Mapping[Any, object]) -> Conversion:
    result, action = Conversion(), _Block(data, ["optimizer", "gpu"])
    if (inner := action.take("optimizer")) is not None:
        if "gpu" in action:
            advice = "set gpus_per_worker to the number of GPUs that each worker had"
            result.leave_out(action.split_off(["gpu"]), advice)
        result.leave_out(action.rest, "only the optimizer is converted")
        data = _as_mapping(inner, "type")
    given = _Block(data, (*_OPTIMIZER, *_MODE, *_ALGORITHM))
    mode = given.take("mode") or given.split_off(_MODE)
    _mode(_Block(_as_mapping(mode, "type"), _MODE, "mode"), result)
    algorithm = given.take("algorithm") or given.split_off(_ALGORITHM)
    decay = given.read("regL2", number, 0)
    if algorithm or decay:
        _solver(_Block(_as_mapping(algorithm, "method"), _ALGORITHM, "algorithm"), decay, result)
    _length(given, result)
    for key, advice in _ELSEWHERE.items():
        if given.is_on(key):
            result.leave_out(given.split_off([key]), advice)
    result.leave_out(given.rest, "it is switched off, or nothing here corresponds")
    return result


def _as_mapping(value: object, key: str) -> Mapping[Any, object]:
    return value if isinstance(value, Mapping) else {key: value}


def _mode(given: _Block, result: Conversion) -> None:
    name = mode_name(given.take("type", "synchronous"))
    own = [key for key in _MODE if key in given and key in MODES[name].model_fields]
    result.keys["mode"] = {"type": name} | {key: given.take(key) for key in own}
    result.leave_out(given.rest, f"mode {name} has no such setting here")
    mode = result.validated().keys["mode"]
    if name == "elastic" and not (mode.get("alpha") and mode.get("sync_freq")):
        result.remarks.append(
            "SAS gives no meaning for an alpha or syncFreq of 0, its default; here that is "
            "automatic: 0.9 divided by the live workers, and 8 batches"
        )


def _solver(given: _Block, decay: float, result: Conversion) -> None:
    usual = "momentum" if "momentum" in given else "adam" if "beta1" in given else "vanilla"
    method = given.read("method", lambda value: choose(value, _METHODS, {"lbfg": "lbfgs"}), usual)
    if method in ("lbfgs", "natgrad"):
        names = ["algorithm", "regL2"] if decay else ["algorithm"]
        result.leave_out(names, f"there is no {method} here; choose a solver.type")
        return
    solver = {"type": "adam" if method == "adam" else "sgd", "lr": given.take("learningRate", 1e-3)}
    if method == "momentum":
        solver["momentum"] = given.take("momentum", 0.9)
    elif method == "adam":
        solver["betas"] = [given.read("beta1", number, 0.9), given.read("beta2", number, 0.999)]
    if decay:
        solver["weight_decay"] = decay
        result.remarks.append(
            "approximated regL2: weight_decay is the penalty of half the squared norm, on every "
            "parameter; SAS does not say how it scales its own"
        )
    if any(key in given for key in _CLIPS):
        upper, lower = (given.read(key, number, 0) for key in _CLIPS)
        if upper == -lower > 0:
            solver["clip_value"] = upper
        else:
            result.leave_out(
                given.spelled(*_CLIPS), "solver.clip_value is one bound for both signs"
            )
    result.keys["solver"] = solver | _policy(given, result)
    result.leave_out(
        given.rest, "this method and policy do not use it, or nothing here corresponds"
    )


def _policy(given: _Block, result: Conversion) -> dict[str, Any]:
    """SAS's count epochs and ours steps, and the file does not say how many steps an epoch has."""
    policy = given.read("learningRatePolicy", lambda value: choose(value, _POLICIES), "fixed")
    if policy == "fixed":
        return {"lr_policy": "fixed"}
    if policy == "poly":
        result.remarks.append(
            "approximated learningRatePolicy: the rate falls at each step here, not each epoch"
        )
        return {"lr_policy": "poly", "power": given.take("power", 0.75)}
    gamma = given.take("gamma", 0.1)
    if policy == "step":
        key, ours = "stepSize", f"gamma: {gamma}, step_size: {given.take('stepSize', 10)} × N"
    elif policy == "multistep":
        key, ours = "steps", f"gamma: {gamma}, step_values: {given.take('steps', [])} × N"
    else:
        key, ours = "power", f"gamma: {gamma} ÷ N, power: {given.take('power', 0.75)}"
    result.leave_out(
        given.spelled("learningRatePolicy", "gamma", key),
        f"SAS counts epochs, and the solver steps; add {{lr_policy: {policy}, {ours}}} to it, "
        "where N is an epoch's steps: the samples ÷ (workers × batch_size), rounded up",
    )
    return {}


def _length(given: _Block, result: Conversion) -> None:
    if "totalMiniBatchSize" in given:
        result.keys["batch_size"] = given.take("totalMiniBatchSize")
        result.remarks.append(
            "approximated totalMiniBatchSize: batch_size is for one worker; divide it by workers"
        )
    elif "miniBatchSize" in given:
        result.keys["batch_size"] = given.take("miniBatchSize")
        result.remarks.append(
            "approximated miniBatchSize: it is for one thread, and batch_size for one worker; "
            "multiply it by the threads that each of SAS's workers had"
        )
    if "maxEpochs" in given:
        result.keys["epochs"] = given.take("maxEpochs")
        mode = result.validated().keys["mode"]
        if mode["type"] == "synchronous" and mode.get("sync_freq", 1) > 1:
            result.remarks.append(
                "approximated maxEpochs: with several workers SAS counts exchanges, which are "
                "syncFreq passes over the data each; multiply epochs by that"
            )
    if (seed := given.read("seed", number, 0)) > 0:
        result.keys["seed"] = seed
    else:
        result.leave_out(given.spelled("seed"), "SAS then seeds by the clock; here the seed is 0")
