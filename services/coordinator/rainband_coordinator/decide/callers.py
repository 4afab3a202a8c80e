"""Who is calling, and what each may change. Every person may see everything."""

import enum
from dataclasses import dataclass
from typing import Protocol

from rainband.errors import ForbiddenError

ADMIN = "admin"
"""The user that the cluster's own token stands for, and the owner of all that has no other."""


class Role(enum.Enum):
    ADMIN = "an admin's token"
    USER = "a user's token"
    MACHINE = "a machine's credential"
    NODE = "the node token"
    RUN = "a run's credential"


PEOPLE = frozenset({Role.ADMIN, Role.USER})


class Owned(Protocol):
    name: str
    owner: str


@dataclass(frozen=True)
class Caller:
    role: Role
    name: str
    """Of the user or the machine, or the id of the run. Empty for the node token."""

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    def may_change(self, owner: str) -> bool:
        return self.is_admin or (self.role is Role.USER and self.name == owner)

    def check_owns(self, thing: Owned) -> None:
        if not self.may_change(thing.owner):
            others = "an admin" if thing.owner == ADMIN else f"{thing.owner} or an admin"
            raise ForbiddenError(
                f"{thing.name} belongs to {thing.owner}, so only {others} can change it"
            )

    def check_admin(self, doing: str) -> None:
        if not self.is_admin:
            raise ForbiddenError(f"only an admin can {doing}")

    def check_serves(self, run_id: str) -> None:
        if not (self.is_admin or (self.role is Role.RUN and self.name == run_id)):
            raise ForbiddenError("this credential is for another run")
