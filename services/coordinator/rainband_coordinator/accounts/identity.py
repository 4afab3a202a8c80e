"""Whom a token or a console's session stands for."""

import hmac
import secrets
import time

from rainband.rpc import tokens
from rainband_coordinator.decide.callers import ADMIN, Caller, Role
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.database.accounts import Kind, Secret

SESSION_SECONDS = 7 * 86_400


def identify(coordinator: Coordinator, token: str) -> Caller | None:
    offered = token.encode(errors="replace")
    if hmac.compare_digest(offered, coordinator.token.encode()):
        return Caller(Role.ADMIN, ADMIN)
    if hmac.compare_digest(offered, tokens.for_nodes(coordinator.token).encode()):
        return Caller(Role.NODE, "")
    if claim := tokens.run_and_machine_in(offered.decode()):
        return _of_run(coordinator, offered, *claim)
    match coordinator.database.accounts.look_up(offered):
        case Secret(Kind.USER, name):
            return _person(coordinator, name)
        case Secret(Kind.MACHINE, name):
            return Caller(Role.MACHINE, name)
    return None


def open_session(coordinator: Coordinator, user: str) -> str:
    """Gives the browser's cookie."""
    cookie, now = secrets.token_urlsafe(32), time.time()
    session = Secret(Kind.SESSION, user, now + SESSION_SECONDS)
    accounts = coordinator.database.accounts
    coordinator.commit(lambda: accounts.put(_session_key(coordinator, cookie), session, now))
    return cookie


def in_session(coordinator: Coordinator, cookie: str) -> Caller | None:
    match coordinator.database.accounts.look_up(_session_key(coordinator, cookie)):
        case Secret(Kind.SESSION, name, expires_at) if time.time() < expires_at:
            return _person(coordinator, name)
    return None


def close_session(coordinator: Coordinator, cookie: str) -> None:
    accounts = coordinator.database.accounts
    coordinator.commit(lambda: accounts.forget(_session_key(coordinator, cookie)))


def _session_key(coordinator: Coordinator, cookie: str) -> bytes:
    """A new token for the cluster ends every session."""
    return hmac.digest(coordinator.token.encode(), cookie.encode(errors="replace"), "sha256")


def _of_run(coordinator: Coordinator, offered: bytes, run_id: str, name: str) -> Caller | None:
    """A joined machine's credential for a run ends when the machine is revoked."""
    if not name:
        genuine = tokens.for_run(coordinator.token, run_id)
    elif machine := coordinator.database.accounts.machine(name):
        genuine = tokens.for_run(coordinator.token, run_id, machine.name, machine.joined_at)
    else:
        return None
    return Caller(Role.RUN, run_id) if hmac.compare_digest(offered, genuine.encode()) else None


def _person(coordinator: Coordinator, name: str) -> Caller | None:
    if name == ADMIN:
        return Caller(Role.ADMIN, ADMIN)
    user = coordinator.database.accounts.user(name)
    return Caller(Role.ADMIN if user.is_admin else Role.USER, name) if user else None
