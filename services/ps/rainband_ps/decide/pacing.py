"""All that the sequencer needs to know about a mode."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pacing:
    round_steps: int | None
    """The steps between barriers. With None there are no barriers: every push is an update."""
    lease: int | None
    """The batches in a lease. With None, a round is shared out by the workers' speeds."""
    all_or_nothing: bool = False
    """A push that is not finite skips its whole round."""
    measures_norm: bool = False
    """An update needs the norm of the gradient across all shards."""
    max_staleness: int | None = None
    max_exchanges: int | None = None
    """How many elastic exchanges may be under way at once."""
