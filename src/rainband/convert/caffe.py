"""A Caffe solver: the optimizer, the rate policy, and when to test and to save."""

from typing import Any

from rainband.convert import prototxt
from rainband.convert.conversion import Conversion
from rainband.errors import SpecError
from rainband.spec.solver import idle_solver_keys

_SCHEDULE = {
    "gamma": "gamma",
    "power": "power",
    "stepsize": "step_size",
    "stepvalue": "step_values",
}


def convert(text: str) -> Conversion:
    given, others = prototxt.parse(text)
    if "base_lr" not in given:
        raise SpecError("base_lr is missing; convert reads a Caffe solver, not a network")
    result = Conversion()
    solver = _optimizer(given, result) | _schedule(given)
    if (passes := given.pop("iter_size", 1)) < 1:
        raise SpecError(f"iter_size is {passes}; it must be at least 1")
    if passes > 1:
        advice = (
            f"set micro_batch_size to the network's batch size, and batch_size to {passes} times it"
        )
        result.leave_out(["iter_size"], advice)
    if (clip := given.pop("clip_gradients", -1)) > 0:
        solver["clip_norm"] = clip / passes  # Caffe clips the sum of the passes, and we their mean
    result.keys["solver"] = solver
    if solver["type"] in ("sgd", "nesterov") and solver["momentum"] and "lr_policy" in solver:
        result.remarks.append(
            "approximated momentum: Caffe applies the rate before the momentum buffer and PyTorch "
            "after it, so they differ for some steps whenever the rate changes"
        )
    solver.setdefault("lr_policy", "fixed")
    _intervals(given, result)
    result.leave_out(given, "Caffe does not use it with this solver and policy either")
    result.leave_out(
        others, "nothing here corresponds; the network and its data are the model file"
    )
    return result


def _optimizer(given: dict[str, Any], result: Conversion) -> dict[str, Any]:
    """Takes the fields that it uses out of `given`, as the functions below do too."""
    if "type" in given and "solver_type" in given:
        raise SpecError("type and solver_type are both given; keep one")
    kind = given.pop("type", prototxt.SOLVER_TYPES[given.pop("solver_type", 0)]).lower()
    solver = {"type": kind, "lr": given.pop("base_lr")}
    if kind in ("sgd", "nesterov"):
        solver["momentum"] = given.pop("momentum", 0.0)
        solver["type"] = kind if solver["momentum"] else "sgd"
    else:
        solver["eps"] = given.pop("delta", 1e-8)
    if kind == "adam":
        solver["betas"] = [given.pop("momentum", 0.0), given.pop("momentum2", 0.999)]
        result.remarks.append(
            "approximated delta: Caffe's Adam adds it before the bias correction and PyTorch's "
            "after it, which matters only in the first steps"
        )
    elif kind == "adadelta":
        solver["decay"] = given.pop("momentum", 0.0)
    elif kind == "rmsprop":
        solver["decay"] = given.pop("rms_decay", 0.99)
    if given.pop("regularization_type", "L2") != "L2":
        given.pop("weight_decay", None)
        advice = "solver.weight_decay is L2; add another penalty in compute_loss"
        result.leave_out(["regularization_type", "weight_decay"], advice)
    elif "weight_decay" in given:
        solver["weight_decay"] = given.pop("weight_decay")
    return solver


def _schedule(given: dict[str, Any]) -> dict[str, Any]:
    """Nothing for a rate that stays as it is."""
    policy = given.pop("lr_policy", "fixed").lower()
    if policy == "fixed" or (policy == "multistep" and "stepvalue" not in given):
        return {}
    idle = idle_solver_keys({"lr_policy": policy, **dict.fromkeys(_SCHEDULE.values())})
    used = [theirs for theirs, ours in _SCHEDULE.items() if theirs in given and ours not in idle]
    return {"lr_policy": policy} | {_SCHEDULE[theirs]: given.pop(theirs) for theirs in used}


def _intervals(given: dict[str, Any], result: Conversion) -> None:
    keys, evaluation = result.keys, {}
    if "max_iter" in given:
        keys["max_steps"] = given.pop("max_iter")
    if "test_interval" in given:
        evaluation["interval"] = given.pop("test_interval")
    if batches := given.pop("test_iter", None):
        evaluation["batches"] = batches[0]
        if batches[1:]:
            result.remarks.append(
                "approximated test_iter: there is one eval_data, so the first is used"
            )
    if evaluation:
        keys["eval"] = evaluation
    if (snapshot := given.pop("snapshot", 0)) > 0:
        keys["checkpoint"] = {"interval": snapshot}
    if (seed := given.pop("random_seed", -1)) >= 0:
        keys["seed"] = seed
