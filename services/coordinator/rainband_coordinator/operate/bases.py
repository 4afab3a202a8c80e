"""What a run can be started from with no code being sent: a registered model, or another run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import StateError
from rainband.spec import RunSpec
from rainband_coordinator.decide.records import Model, Run
from rainband_coordinator.operate.coordinator import Coordinator


@dataclass(frozen=True)
class Base:
    """A spec to change, and a folder with the bundle and any starting weights."""

    kind: str
    name: str
    spec: RunSpec
    folder: Path
    digests: dict[str, str]
    model_name: str
    """The registered model whose code this is, if there is one."""
    check_still_there: Callable[[], object]
    is_trusted: bool
    """Not if a user sent the code, whoever starts it now."""


def of_model(coordinator: Coordinator, model: Model) -> Base:
    def check_still_there() -> None:
        if coordinator.database.models.find(model.name).id != model.id:
            raise StateError(f"the model {model.name!r} was replaced meanwhile; try again")

    folder = coordinator.folder.model(model.id)
    return Base(
        "model",
        model.name,
        model.spec,
        folder,
        model.digests,
        model.name,
        check_still_there,
        model.is_trusted,
    )


def of_run(coordinator: Coordinator, run: Run) -> Base:
    model = coordinator.database.models.of_run(run.id)
    has_its_code = model and model.digests.get("bundle") == run.digests.get("bundle")
    return Base(
        kind="run",
        name=run.name,
        spec=run.submitted_spec.replace({"name": None}),
        folder=coordinator.folder.run(run.id),
        digests=run.digests,
        model_name=run.model_name if has_its_code else "",
        check_still_there=lambda: coordinator.find(run.id),
        is_trusted=run.is_trusted,
    )
