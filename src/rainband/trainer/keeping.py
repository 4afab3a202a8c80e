"""What lasts from one step of the user's loop to the next: what it names, and all its variables."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from rainband.text import listed, printable
from rainband.trainer.code.refusal import refusal
from rainband.trainer.driver import Driver
from rainband.trainer.optim.groups import parameters_of
from rainband.trainer.optim.schedule_length import hold_at_its_end
from rainband.trainer.randomness import generators
from rainband.trainer.randomness.seeds import own_generators
from rainband.trainer.scaling import Scaling
from rainband.trainer.setup import Setup
from rainband.trainer.variables.held import Variables
from rainband.trainer.variables.parts import Anatomy, name_of
from rainband.trainer.variables.scopes import OwnCode
from rainband.trainer.variables.travelling import TravellingVariables

_SAID_BY_STEP = 100
"""Or at the end of the first epoch, by when most variables have changed."""
_MOST_NAMES = 20


class Keeping:
    variables: Variables
    travelling: TravellingVariables
    """Both are there once the loop has begun."""

    def __init__(self, driver: Driver, setup: Setup, scaling: Scaling, says: bool) -> None:
        self._driver, self._setup, self._scaling = driver, setup, scaling
        self._replica, self._solver = driver.replica, setup.solver
        self._trained = set(map(id, self._replica.trained))
        self.objects: list[Any] = [*self._solver.optimizers, *self._solver.schedulers]
        """Those that save their own state."""
        self.named: dict[str, Any] = {}
        self.found: dict[str, Any] = {}
        """Those of them that the loop did not name."""
        self._says, self._has_news = says, False
        self.has_begun = self.minds_lead = False
        """Whether the loop has asked who the lead is."""

    def own_code(self) -> OwnCode:
        setup = self._setup
        return OwnCode(Path.cwd() if setup.plan.spec.project else setup.recipe.path.parent)

    def keep(self, name: str, kept: Any) -> None:
        if isinstance(kept, Optimizer):
            self._claim(name, kept)
        self._add(name, kept)
        self.named[name] = kept

    def begin(self, steps_itself: bool) -> None:
        """For the generator that the loop goes through, at its first item."""
        self.has_begun, is_replica = True, not self._setup.plan.mode.workers_step
        anatomy = Anatomy(self.own_code(), self._replica.module)
        self.variables = Variables(anatomy, self.named, self._live)
        found = [*self.variables.found()]
        saving = {place: each for place, each in found if anatomy.saves_itself(each)}
        # In a replica we step schedulers ourselves, and one steps those that it holds.
        inner = _held_by([*self.objects, *saving.values()]) if is_replica else set()
        for place, each in saving.items():
            if not (self.has(each) or id(each) in inner):
                self._add(f"{name_of(place)} of {place[0]}", each)
                self.found[name_of(place)] = each
                if steps_itself and self.trains(each) and not self._solver.chosen_keys:
                    self._driver.stepper.give_way(name_of(place), each)
        kinds = (*generators.KINDS, np.random.Generator)
        own_generators.find(*(each for _, each in found if issubclass(type(each), kinds)))
        self.travelling = TravellingVariables(self.variables, is_replica)
        self._replica.kept.add("the loop's variables", self.travelling)

    def has(self, value: object) -> bool:
        return any(each is value for each in self.objects)

    def trains(self, optimizer: object) -> bool:
        """Whether it is an optimizer of the model's trained parameters."""
        is_one = isinstance(optimizer, Optimizer)
        return is_one and not self._trained.isdisjoint(map(id, parameters_of(optimizer)))

    def check_stepped(self, optimizer: Optimizer) -> None:
        """At the first step of one that trains the model."""
        kind = type(optimizer).__name__
        name = next((name for name, each in self.found.items() if each is optimizer), None)
        # A scheduler refers to its optimizer without saving it. A wrapper saves the one inside.
        wrappers = [each for each in self.objects if hasattr(each, "param_groups")]
        if name is None and (self.has(optimizer) or id(optimizer) in _held_by(wrappers)):
            return
        if not (name or (self._setup.plan.mode.workers_step and self.travelling.has(optimizer))):
            raise refusal(
                f"the loop steps a {kind} optimizer that would not reach a worker that joins; make "
                "it before the loop, and hold it in a variable or give it to run.keep"
            )
        self._claim(name or f"a {kind}", optimizer)

    def note_step(self, index: int) -> None:
        self.travelling.is_used = True
        if index < min(_SAID_BY_STEP, self._setup.plan.steps_per_epoch):
            self._has_news = self._says
        else:
            self.say_what_travels()

    def say_what_travels(self) -> None:
        """Once, on a lead that has been there from the start."""
        has_news, self._has_news = self._has_news, False
        if not (has_news and self._driver.has_lead):
            return
        travelling, lost = self.travelling.names()
        lines = {
            "these variables are saved with the run, and reach any worker that joins": travelling
            | self.found.keys(),
            "these cannot be saved, so a worker that joins must make them anew": lost,
        }
        for text, names in lines.items():
            if names:
                print(printable(f"{text}: {listed(sorted(names), _MOST_NAMES)}"), flush=True)

    def _claim(self, name: str, optimizer: Optimizer) -> None:
        """As the one that trains the model."""
        parameters, inventory = parameters_of(optimizer), self._replica.inventory
        if any(p.requires_grad and id(p) not in self._trained for p in parameters):
            raise refusal(
                f"{name} has a parameter that the run does not train, whose gradient would not "
                "be averaged; make it part of the model, with requires_grad from the start"
            )
        if optimizer not in self._solver.optimizers or name in self.found:
            self._driver.stepper.give_way(name, optimizer)
        own = set(map(id, parameters))
        inventory.dormant |= {k: v for k, v in inventory.frozen.items() if id(v) in own}

    def _add(self, name: str, kept: Any) -> None:
        self._scaling.watch(kept)
        hold_at_its_end(kept)
        self._replica.kept.add(name, kept)
        if not self.has(kept):
            self.objects.append(kept)

    def _live(self) -> dict[str, Tensor]:
        model, kept = self._replica.module, self._replica.kept
        return dict([*model.named_parameters(), *model.named_buffers()]) | kept.optimizer_tensors()


def _held_by(holders: list[Any]) -> set[int]:
    """The ids of their attributes and of the items in those, but for a scheduler's optimizer."""
    parts = [
        part
        for holder in holders
        for name, part in getattr(holder, "__dict__", {}).items()
        if name != "optimizer" or hasattr(holder, "param_groups")
    ]
    items = [item for part in parts if isinstance(part, list | tuple) for item in part]
    return set(map(id, [*parts, *items]))
