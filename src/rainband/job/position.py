"""How far a run has come: what a checkpoint holds besides tensors."""

import json
from dataclasses import dataclass, field

POSITION_KEY = "standing"
"""In the metadata of a checkpoint's first file."""


@dataclass
class RunPosition:
    frontier: int = 0
    settled: list[int] = field(default_factory=list)
    """The settled batches above the frontier."""
    samples: int = 0
    skipped: int = 0
    seconds: float = 0.0
    loss: float | None = None
    eval: dict[str, float] = field(default_factory=dict)
    eval_step: int = 0
    evaluations: int = 0
    """How many have been finished."""
    is_scored: bool = False
    """`eval` is the final evaluation."""
    best: float | None = None
    """With early stopping: the metric's best value, at `best_step`."""
    best_step: int | None = None
    since_best: int = 0
    reverted: bool = False
    """The weights are those of `best_step`."""
    generation: int = 0
    """With the optimizer on the workers: the one that committed the latest step. Two that commit
    the same step may round it differently, so equal frontiers alone do not mean equal states."""
    rate_drops: int = 0
    """How often `solver.plateau` has lowered the rate. The other three are its bookkeeping."""
    plateau_best: float | None = None
    on_plateau: int = 0
    cooldown: int = 0
    is_mixed: bool = False
    """Workers on unlike hardware have stepped together, so their weights may differ by rounding."""
    source: str | None = None
    """The `continue_from` of the run that came this far, which may be another than its reader."""
    first_rates: list[float] | None = None
    """With `solver.plateau`: the rates that `rate_drops` have lowered."""

    @property
    def rank(self) -> tuple[int, int, int, bool]:
        """Of two positions, the one to go on from has the greater."""
        return self.generation, self.frontier, self.evaluations, self.reverted

    @property
    def evaluated_step(self) -> int:
        """Whose weights `eval` is of. The final evaluation comes after any going back."""
        is_of_the_best = self.is_scored and self.reverted
        return self.best_step if is_of_the_best and self.best_step is not None else self.eval_step

    @property
    def is_on_the_curve(self) -> bool:
        """An evaluation of earlier weights has no step of its own, and must replace no other."""
        return self.evaluated_step == self.eval_step

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> "RunPosition":
        return cls(**json.loads(text))
