"""Every error that Rainband raises on purpose. Each message is written to be shown as it is."""

from collections.abc import Iterable


class RainbandError(Exception):
    """The base of all of Rainband's errors."""


class SpecError(RainbandError):
    """A bad spec or bad usage. Commands exit with status 2.

    `problems` holds one (dotted key, sentence) pair for each mistake, so that a form can show it
    beside its field. A mistake that belongs to no single key has the key "".
    """

    def __init__(self, message: str, problems: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.problems: list[tuple[str, str]] = list(problems) or [("", message)]


class ModelError(RainbandError):
    """The model file breaks the contract: a function is missing or returns the wrong thing."""


class DataError(ModelError):
    """The data is missing, empty or unreadable on this machine. Another may have it."""


class UnreachableError(RainbandError):
    """A service did not answer in time."""


class AuthError(RainbandError):
    """The token is missing or wrong. `reason` is the message without the words on who refused."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message


class ForbiddenError(AuthError):
    """The token is known, but its holder may not do this, such as stop another user's run."""


class NotFoundError(RainbandError):
    """The run, node or other thing that was named does not exist."""


class StateError(RainbandError):
    """The request is not possible in the present state, such as pausing a finished run."""


class LimitError(RainbandError):
    """The request is over one of the cluster's limits."""


class RunFailedError(RainbandError):
    """The run ended in the state `failed`."""


class WaitTimeoutError(RainbandError, TimeoutError):
    """The time given to a wait ran out. What was waited for goes on."""
