"""What hooks change between two steps, in themselves, the model and the user's files, as one kept
object. What changes at other times comes of one worker's batches, and stays with that worker."""

import copy
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rainband.trainer.model.kept import Kept
from rainband.trainer.packing import decode_state, encode_state
from rainband.trainer.variables.encoding import Encoder, Shared
from rainband.trainer.variables.held import Variables
from rainband.trainer.variables.parts import WHOLE, Anatomy, Place, descend, put
from rainband.trainer.variables.scopes import UNSET, Globals, OwnCode
from rainband.trainer.variables.snapshot import SHORT, Change, Snapshot, address, is_dense
from rainband.trainer.variables.travelling import TravellingVariables

_ROOTS = "the hooks"
_MODEL = _ROOTS, "model"


class HookedCode(OwnCode):
    """No frame of the user's outlasts a hook, so its scopes are the model, hooks and files."""

    def __init__(self, folder: Path, model: nn.Module, hooks: Iterable[object]) -> None:
        super().__init__(folder)
        self.model = model
        self._roots = {type(each).__name__ + "'" * n: each for n, each in enumerate(hooks)}
        self._roots["model"] = model
        self._kinds = list(map(type, self._roots.values()))

    def has_class(self, kind: type) -> bool:
        return kind in self._kinds or super().has_class(kind)

    def scopes(self) -> dict[str, Any]:
        names = (base.__module__ for kind in self._kinds for base in kind.__mro__)
        files = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in names}
        scopes = {name: Globals(each) for name, each in files.items() if self.has_globals(each)}
        return {_ROOTS: self._roots} | scopes


class HookVariables:
    """To tell who changes what, it looks at some calls of the hooks, and at the time after each."""

    def __init__(self, code: HookedCode, opaque: Iterable[object], device: torch.device) -> None:
        """The origin is now. The `opaque` objects are looked after elsewhere."""
        self._model, self._device, self.anatomy = code.model, device, Anatomy(code, code.model)
        self._opaque = {str(id(each)): each for each in opaque}
        self._variables = Variables(self.anatomy, self._opaque, self._saved_tensors)
        self._travelling = TravellingVariables(self._variables, is_replica=False)
        self._baseline = self._with_samples(self._variables.baseline)
        self._long = {key for key, node in self._baseline.nodes.items() if _is_long(node.value)}
        self._saving = Kept(device)
        """The objects that save their own state, but for the run's optimizers and schedulers."""
        for place, each in self._variables.found():
            if self.anatomy.saves_itself(each):
                parts = each, getattr(each, "optimizer", each)
                if not any(str(id(part)) in self._opaque for part in parts):
                    self._saving.add(repr(place), each)
        self._since: Snapshot | None = self._baseline
        """From the end of the last hook, if that was looked at."""
        self._calls: Counter[str] = Counter()
        self._by_hooks: set[Place] = set()
        self._set_up: dict[Place, object] = {}
        """What a hook made in its first call and cannot be stored. Each worker makes its own."""
        self.own: set[Place] = set()
        self.has_all_batches = False
        """So that what they leave in the model is the run's too."""
        self._held: dict[str, Any] | None = None

    def is_due(self, kind: str) -> bool:
        """For a look at something frequent: the first few times, and then ever more rarely."""
        self._calls[kind] += 1
        return self._calls[kind] <= 4 or self._calls[kind].bit_count() == 1

    @contextmanager
    def calling(self, hook: str, is_inspected: bool = False) -> Iterator[list[Change]]:
        """Around a hook that every worker calls. If it is looked at, the list gets its changes."""
        self._note_own()
        self._since, changes = None, list[Change]()
        before = self.survey() if self.is_due(hook) or is_inspected else None
        yield changes
        if before:
            changes += before.changes()
            self._by_hooks.update(change.place for change in changes)
            if self._calls[hook] == 1:
                self._set_up |= {change.place: change.new for change in self.unstorable(changes)}
            self._since = self.survey()

    def survey(self) -> Snapshot:
        """Of a list that was long from the start, and may hold samples, only the top level."""
        tensors = filter(is_dense, self._saved_tensors().values())
        closed = {*map(id, self._opaque.values()), *map(address, tensors), *self._long}
        return self._with_samples(Snapshot.of_all(self.anatomy, self._baseline.scopes, closed))

    def holders(self, place: Place) -> list[Any]:
        """Of each piece of the place after the scope's name, as they are now."""
        holders = [self._baseline.scopes.get(place[0], UNSET)]
        for label in place[1:-1]:
            holders.append(descend(holders[-1], (label,), self.anatomy.parts))
        return holders

    def unstorable(self, changes: list[Change]) -> Iterator[Change]:
        if not changes:
            return
        shared = Shared(self.anatomy, self._baseline, self._saved_tensors())
        for change in changes:
            encoder = Encoder(shared)
            (encoder.encode_content if change.key is WHOLE else encoder.encode)(change.new)
            if encoder.losses:
                yield change

    def copy_to(self, model: nn.Module) -> None:
        """What hooks have changed in the model, to one that is newly built."""
        for change in list(self._baseline.changes()):
            if change.at[:2] == _MODEL and not self._is_own(change):
                own, holder = (
                    descend(each, change.at[2:], self.anatomy.parts)
                    for each in (self._model, model)
                )
                # The model may have let go of what has changed, or share it with the new one.
                if own is change.holder and holder is not UNSET and holder is not own:
                    is_container = type(change.new) in (list, dict, set)
                    put(holder, change.key, copy.copy(change.new) if is_container else change.new)

    def hold(self) -> None:
        """The state stays as it is now, whatever later hooks do."""
        self._held = decode_state(encode_state(self.state_dict(), "the hooks"), self._device)

    def go_back(self) -> None:
        """To the state that is held, if there is one."""
        if self._held:
            self.load_state_dict(self._held)

    def state_dict(self) -> dict[str, Any]:
        if self._held:
            return self._held
        with ExitStack() as stack:
            for gathered in self._choose_what_stays():
                stack.enter_context(_emptied(gathered))
            state = self._travelling.state_dict()
        return state | {"by hooks": set(self._by_hooks), "objects": self._saving.pack()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._by_hooks |= state["by hooks"]
        self._choose_what_stays()
        self._travelling.load_state_dict(dict(state))
        self._saving.load(state["objects"], {})
        self._since, self._held = self.survey(), None

    def _choose_what_stays(self) -> list[Any]:
        """Gives the lists and dicts that hooks expect, but whose items cannot travel."""
        self._note_own()
        local, mixed, gathered = set[Place](), [], []
        for change in self._baseline.changes():
            is_own = self._is_own(change) and not (self.has_all_batches and change.at[:2] == _MODEL)
            if is_own or self._set_up.get(change.place, WHOLE) is change.new:
                local.add(change.place)
            elif change.place in self.own:
                mixed.append(change)
        for change in self.unstorable(mixed):
            if type(change.new) in (list, dict):
                gathered.append(change.new)
            else:
                local.add(change.place)
        self._variables.local = local
        return gathered

    def _is_own(self, change: Change) -> bool:
        is_cached = isinstance(change.holder, dict) and change.at in self.own
        return (change.place in self.own or is_cached) and change.place not in self._by_hooks

    def _note_own(self) -> None:
        for change in self._since.changes() if self._since else ():
            is_cached = isinstance(change.holder, dict) and change.old is UNSET
            self.own.add(change.at if is_cached else change.place)

    def _with_samples(self, snapshot: Snapshot) -> Snapshot:
        """A hook may shuffle or extend the lists that a dataset holds."""
        for key, node in snapshot.nodes.items():
            is_container = isinstance(node.value, list | dict)
            if is_container and node.parts is None and str(key) not in self._opaque:
                node.parts = self.anatomy.parts(node.value)
        return snapshot

    def _saved_tensors(self) -> dict[str, Tensor]:
        """Those of the model's state dict."""
        return {
            f"{path}.{key}": tensor
            for path, module in self._model.named_modules()
            for key, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and key not in module._non_persistent_buffers_set
        }


def _is_long(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) > SHORT


@contextmanager
def _emptied(container: Any) -> Iterator[None]:
    content = container.copy()
    container.clear()
    try:
        yield
    finally:
        container.update(content) if isinstance(container, dict) else container.extend(content)
