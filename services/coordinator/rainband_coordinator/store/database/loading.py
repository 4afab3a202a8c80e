"""Reads stored records, and fills in what earlier releases did not store.

All that is above the store sees today's records only.
"""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from rainband.errors import RainbandError
from rainband.spec import RunSpec
from rainband.spec.solver import Solver
from rainband_coordinator.decide.callers import ADMIN
from rainband_coordinator.decide.records import Model, Run, State, to_remember
from rainband_coordinator.decide.trials import Trial

_FIELDS = TypeAdapter(dict[str, Any])


def load_run(record: str | bytes) -> Run:
    run = Run.model_validate(_with_trust(record))
    if not run.submitted_json:
        with suppress(RainbandError):  # whoever needs the spec will say what is wrong with it
            run.submitted_json = to_remember(
                _without_defaults(run.spec) if run.origin else run.spec
            )
    return run


def load_model(record: str | bytes) -> Model:
    return Model.model_validate(_with_trust(record))


def infer_eval_data(trials: list[Trial]) -> None:
    """0.1.0 did not store whether there is any. Trials that completed unevaluated show that."""
    if {bool(trial.progress.eval) for trial in trials if trial.state == State.COMPLETED} == {False}:
        for trial in trials:
            trial.has_eval_data = bool(trial.has_eval_data)


def _with_trust(record: str | bytes) -> dict[str, Any]:
    """Before 0.3.0, the owner was all that was stored about who had sent the code."""
    fields = _FIELDS.validate_json(record)
    if fields.get("by_admins") is None:
        fields["by_admins"] = fields.get("owner", ADMIN) == ADMIN
    return fields


def _without_defaults(spec: RunSpec) -> RunSpec:
    """0.1.0 kept only the filled-in spec, so a default is taken for a key that nobody gave."""
    usual = Solver(type=spec.solver.type).with_defaults()
    filled = (key for key, value in spec.solver if value == getattr(usual, key) and key != "type")
    undone = {f"solver.{key}": Solver.model_fields[key].default for key in filled}
    side = {"mode.optimizer_on": "auto"} if spec.mode.type == "synchronous" else {}
    return spec.replace(undone | side)
