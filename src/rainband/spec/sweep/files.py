"""From what a user types, a path and some settings, to a validated sweep."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.documents import read_document
from rainband.spec.files import SHORTCUTS, from_files, set_by, with_script
from rainband.spec.messages import fold
from rainband.spec.overrides import Sections, join
from rainband.spec.run import SECTIONS
from rainband.spec.sweep.settings import Goal, Settings
from rainband.spec.sweep.trials import SweepSpec, split_keys

SweepSource = SweepSpec | Mapping[str, object] | str | os.PathLike[str]


def make_sweep(source: SweepSource, keys: Mapping[str, object]) -> SweepSpec:
    """From a sweep file or the same data, with dotted keys overridden, and absolute paths."""
    overrides = {SHORTCUTS.get(key, key): value for key, value in keys.items()}
    if isinstance(source, SweepSpec):
        return make_sweep(json.loads(source.to_json()), keys) if keys else source
    if isinstance(source, Mapping):
        return _resolve(source, overrides, Path())
    data = read_document(source)
    with messages.located(source, elsewhere=overrides):
        if data is None:
            raise SpecError("the file is empty; a sweep needs at least model and sweep.space")
        return _resolve(data, overrides, Path(source).parent)


_SWEEP_LAYOUT = Sections(Settings.model_fields, {"goal": Goal.model_fields})


def _resolve(data: object, overrides: Mapping[str, object], folder: Path) -> SweepSpec:
    base, given = split_keys(data)
    own = {key for key in overrides if fold(key.partition(".")[0]) == "sweep"}
    changes = _SWEEP_LAYOUT.settings({key.partition(".")[2]: overrides[key] for key in own})
    # The space's keys hold dots, so each is replaced whole.
    axes = {join(path[1:]): changes.pop(path) for path in list(changes) if path[0] == "space"}
    if isinstance(given, Mapping):
        given = _SWEEP_LAYOUT.lay(Settings._prepare(given), changes)
        if axes and isinstance(space := given.get("space", {}), Mapping):
            given["space"] = {**space, **axes}
    settings = Settings.model_validate(given)
    run_keys = {key: value for key, value in overrides.items() if key not in own}
    changes = SECTIONS.settings(with_script(run_keys, base))
    if clashes := sorted(settings.space.keys() & set(map(join, changes))):
        raise messages.refuse([(key, f"{key} is swept, so it cannot be set") for key in clashes])
    sweep = SweepSpec(SECTIONS.override(base, changes), settings)
    found = from_files(sweep.first_trial(), folder, set_by(run_keys))
    sweep = SweepSpec(SECTIONS.lay(sweep.base, SECTIONS.settings(found)), settings)
    sweep.candidates()  # raises for a bad trial
    return sweep
