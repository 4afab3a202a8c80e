"""The spec's `skip`: whatever the run would not honour refuses it, until that key names it."""

from collections.abc import Iterable

from rainband.errors import ModelError
from rainband.spec import RunSpec
from rainband.spec.messages import listing, nearest
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal


class Skips:
    def __init__(self, recipe: Recipe, spec: RunSpec) -> None:
        self._recipe, self.names = recipe, list(spec.skip or ())
        self._known: set[str] = set()
        self._refused: dict[str, str] = {}

    def has(self, name: str) -> bool:
        """Asking makes it a name that `skip` may have."""
        self._known.add(name)
        return name in self.names

    def require(self, name: str, fault: str) -> None:
        """`settle` refuses the run for this fault, unless it is skipped."""
        if not self.has(name):
            self._refused.setdefault(name, fault)

    def settle(self) -> None:
        """Once the adapter has seen everything, so that one refusal can name it all."""
        for name in (name for name in self.names if name not in self._known):
            match = nearest(name, self._known) or nearest(name.rpartition(".")[2], self._known)
            advice = f"did you mean {match}?" if match else "remove it"
            raise ModelError(
                f"{self._recipe.name}: skip has {name}, which is no hook, callback or setting "
                f"that this run's Lightning module or Trainer has; {advice}"
            )
        if self._refused:
            raise self.refusal(self._refused, "; ".join(self._refused.values()))
        if self.names:
            self._recipe.remarks.append(
                f"as skip says, it trains without {listing(self.names, 'and')}"
            )

    def refusal(self, names: Iterable[str], fault: str) -> ModelError:
        """For what shows only during training."""
        return refusal(f"{self._recipe.name}: {fault}; {self.way_out(names)}")

    def way_out(self, names: Iterable[str]) -> str:
        new = [name for each in names for name in each.split(", ")]
        key = f"skip: [{', '.join(dict.fromkeys([*self.names, *new]))}]"
        return f"to train without {'it' if len(new) == 1 else 'them'}, put `{key}` in the spec"
