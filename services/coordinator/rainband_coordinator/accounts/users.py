"""What admins can do to users."""

import re
import time

from rainband.errors import NotFoundError, SpecError, StateError
from rainband.rpc import tokens
from rainband.text import abridged
from rainband_coordinator.decide.callers import ADMIN
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.database.accounts import Accounts, Kind, Secret, User

_NAME = re.compile(r"[a-z0-9][\w.@-]{0,63}", re.ASCII | re.IGNORECASE)


def everyone(accounts: Accounts) -> list[User]:
    return [User(ADMIN, True, 0.0), *accounts.users()]


def add(coordinator: Coordinator, name: str, is_admin: bool, token: str) -> None:
    accounts = coordinator.database.accounts
    if accounts.look_up(token.encode()) == Secret(Kind.USER, name):
        return  # an earlier try's reply was lost
    if known := accounts.user(name):
        raise StateError(
            f"there is already a user named {known.name}; "
            f"for another token of theirs, run: rainband invite --user {known.name}"
        )
    with coordinator.database.transaction():
        ensure(accounts, name, is_admin)
        give_token(accounts, Kind.USER, name, token)


def remove(coordinator: Coordinator, name: str) -> None:
    accounts = coordinator.database.accounts
    _check_not_built_in(name)
    if (user := accounts.user(name)) is None:
        raise NotFoundError(f"there is no user {abridged(name)!r}")
    coordinator.commit(lambda: accounts.remove_user(user.name))
    coordinator.progressed.fire()  # which ends their watches


def ensure(accounts: Accounts, name: str, is_admin: bool) -> User:
    """The user of that name, who is added if there is none."""
    check_name(name, "user")
    _check_not_built_in(name)
    if (user := accounts.user(name)) is None:
        accounts.add_user(user := User(name, is_admin, time.time()))
    elif is_admin and not user.is_admin:
        raise StateError(f"{user.name} is not an admin; to change that, remove the user first")
    return user


def give_token(accounts: Accounts, kind: Kind, holder: str, token: str) -> None:
    form = tokens.USER if kind is Kind.USER else tokens.MACHINE
    if not tokens.is_of(form, token) or accounts.look_up(token.encode()):
        raise SpecError(f"a {kind}'s token must be new: {form} and 32 random bytes in base64")
    accounts.put(token.encode(), Secret(kind, holder), time.time())


def check_name(name: str, noun: str) -> None:
    if not _NAME.fullmatch(name):
        raise SpecError(
            f"{abridged(name)!r} cannot name a {noun}; use up to 64 ASCII letters, digits and "
            "the signs . _ - @, and start with a letter or a digit"
        )


def _check_not_built_in(name: str) -> None:
    if name.lower() == ADMIN:
        raise SpecError(f"{ADMIN} is the user of the cluster's own token; choose another name")
