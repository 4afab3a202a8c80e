"""Refuses a training that depends on what a framework's hook has made of one worker's batches.

What a worker's batches gather, such as a list of outputs, is its own, and so is whatever a hook
makes of that. A report may come of a worker's own values, but the training may not depend on them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn
from torch.utils.data import Dataset

from rainband.errors import ModelError
from rainband.trainer.frameworks.reading import Attribute, noting_reads, withholding
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.variables.of_hooks import HookVariables
from rainband.trainer.variables.parts import descend, name_of
from rainband.trainer.variables.snapshot import Change, Snapshot

_OF_OWN_BATCHES = (
    "from what one worker's batches have gathered, which differs between workers (set it in a hook "
    "that reads none of that)"
)
_CANNOT_TRAVEL = (
    "to something that cannot be handed to a worker that joins (keep a number or a flag, and "
    "choose by that where it is used)"
)


@dataclass(slots=True)
class Call:
    """Of a hook. What it has changed is known afterwards, if it was looked at."""

    why_own: str = ""
    """Why other workers would not get the same from it, if that is so."""
    has_changed: bool = False
    has_changed_data: bool = False


class Attributes:
    def __init__(self, variables: HookVariables, skips: Skips, is_alone: bool) -> None:
        """A worker that `is_alone` has every batch, so nothing is its own."""
        self.variables, self._skips, self._is_alone = variables, skips, is_alone
        variables.has_all_batches = is_alone
        self._gathered: set[Attribute] = set()
        self._unfit: dict[Attribute, tuple[str, str]] = {}
        """Those that hooks have made this worker's own, each with the hook and the reason."""
        self._hooks_with_own: set[str] = set()
        self._call = Call()

    @contextmanager
    def batch(self, kind: str) -> Iterator[None]:
        """Around code that only the worker with the batch runs."""
        variables, anatomy = self.variables, self.variables.anatomy
        unfit = self._unfit.keys() - self._gathered
        before = variables.survey() if variables.is_due(kind) else None
        values = {each: Snapshot.of_all(anatomy, {"": self._value(each)}) for each in unfit}
        with noting_reads(unfit) as read, withholding(unfit, self._refusal):
            yield
        for change in before.changes() if before else ():
            variables.own.add(change.place)
            self._gathered.add(self._attribute(change))
        for each in sorted(read - self._gathered, key=lambda each: name_of(each.place)):
            if values[each].scopes[""] is self._value(each) and not any(values[each].changes()):
                raise self._refusal(each)
            self._gathered.add(each)

    @contextmanager
    def hook(self, hook: str, is_frequent: bool, why_own: str = "") -> Iterator[Call]:
        """A frequent hook is looked at ever more rarely, unless it has read a worker's own."""
        self._call = call = Call(why_own)
        own = () if self._is_alone else self._gathered | self._unfit.keys()
        is_inspected = not is_frequent or hook in self._hooks_with_own
        with self.variables.calling(hook, is_inspected) as changes, noting_reads(own) as read:
            yield call
        if read:
            self.note_own()
        if call.why_own:
            self._hooks_with_own.add(hook)
        lost = {change.place for change in self.variables.unstorable(changes)}
        reasons: dict[Attribute, str] = {}
        for change in changes:
            holders = self.variables.holders(change.place)
            call.has_changed = True
            call.has_changed_data |= any(isinstance(each, Dataset) for each in holders)
            is_layer = isinstance(change.new, nn.Module) and isinstance(change.holder, nn.Module)
            why = call.why_own or (_CANNOT_TRAVEL if is_layer or change.place in lost else "")
            each = Attribute.around(change.place, holders)
            reasons[each] = reasons.get(each) or why
        for each, why in reasons.items():
            self._unfit.pop(each, None)
            if why and each not in self._gathered:
                self._unfit[each] = hook, why
                if not each.can_be_watched:
                    raise self._refusal(each)

    def note_own(self) -> None:
        """The hook that is running has read something that only this worker has."""
        if not self._is_alone:
            self._call.why_own = self._call.why_own or _OF_OWN_BATCHES

    def _attribute(self, change: Change) -> Attribute:
        return Attribute.around(change.place, self.variables.holders(change.place))

    def _value(self, each: Attribute) -> object:
        return descend(each.holder, each.place[-1:], self.variables.anatomy.parts)

    def _refusal(self, each: Attribute) -> ModelError:
        hook, why = self._unfit[each]
        fault = f"the training depends on {name_of(each.place)}, which is set by {hook} {why}"
        return self._skips.refusal([hook], fault)
