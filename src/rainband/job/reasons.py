"""A run's reason says in a sentence what it is doing, if that is not training."""


class Waiting(str):
    """A reason that says what the run is waiting for, as opposed to saving, loading or evaluating.

    Listings show such a run as waiting, and not as running.
    """

    __slots__ = ()
