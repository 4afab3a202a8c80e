"""What is learned about a model file on the way to its recipe, for the run's first lines."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from rainband.trainer.code.model_file import ModelFile


@dataclass(slots=True)
class Account:
    sources: dict[str, str] = field(default_factory=dict)
    """By the name of a supplied function, what it stands for."""
    schedule: str = ""
    """In words, where the scheduler's class would not say it."""
    adapter: object = None
    """Of a framework whose methods are in use. It has named those that are not."""
    padding: int | None = None
    """What fills out the narrower of a supplied `predict`'s rows, where batches differ in width."""
    remarks: list[str] = field(default_factory=list)


_accounts: WeakKeyDictionary[ModelFile, Account] = WeakKeyDictionary()


def account_of(file: ModelFile) -> Account:
    return _accounts.setdefault(file, Account())
