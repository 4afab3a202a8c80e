"""The sections that follow a metric of the evaluations."""

import re
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from rainband.spec.scalars import Label, Number, Whole, one_of
from rainband.spec.section import Section

_SMALLER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(?:r?mse|mae|mape|nll|ppl|[cw]er)(?![a-z])"
)
Direction = Literal["auto", "min", "max"]


class Aim(Section):
    """A metric, and which way is better."""

    metric: Label = Field(
        default="loss", description="loss, or a name from compute_metrics or score."
    )
    direction: Annotated[Direction, one_of(get_args(Direction))] = Field(
        default="auto", description="auto is min for a name such as loss or error, and else max."
    )

    @property
    def maximizes(self) -> bool:
        if self.direction == "auto":
            return not _SMALLER_IS_BETTER.search(self.metric.lower())
        return self.direction == "max"


class EarlyStopping(Aim):
    """Ends the run when a metric has stopped improving."""

    prefix: ClassVar[str] = "early_stopping"

    patience: Whole = Field(default=3, ge=1, description="Evaluations in a row that are no better.")
    keep: Annotated[Literal["best", "last"], one_of(("best", "last"))] = Field(
        default="best", description="The result: the best evaluation's weights, or the last step's."
    )


class Plateau(Aim):
    """Lowers the rate when a metric has stopped improving, as ReduceLROnPlateau does."""

    prefix: ClassVar[str] = "solver.plateau"

    factor: Number = Field(default=0.1, gt=0, lt=1, description="What the rate is multiplied by.")
    patience: Whole = Field(
        default=10, ge=0, description="Evaluations that may be no better. One more lowers the rate."
    )
    threshold: Number = Field(
        default=1e-4, ge=0, lt=1, description="The share of the best value that counts as better."
    )
    cooldown: Whole = Field(
        default=0, ge=0, description="Evaluations after a drop that are not held against the rate."
    )
