"""The forms of tokens other than the cluster's own, which may be any text.

A user's and a joined machine's are random. The others are derived, each from the one before it in
these two chains, so the coordinator stores none of them and a restart changes none:

    the cluster's token -> the node token
    the cluster's token -> one machine's credential for one run -> its pass to that run's servers
"""

import hashlib
import hmac
import re
import secrets

from rainband.security import Security

USER, MACHINE, _NODE, _RUN, _PASS = "rbu_", "rbm_", "rbn_", "rbr_", "rbp_"


def new(kind: str) -> str:
    return kind + secrets.token_urlsafe(32)


def is_of(kind: str, token: str) -> bool:
    return re.fullmatch(rf"{kind}[\w-]{{43}}", token, re.ASCII) is not None


def for_nodes(cluster_token: str) -> str:
    """It attaches workers and servers, and does nothing else.

    The Helm chart works it out too, and has no HMAC.
    """
    return _NODE + hashlib.sha256(f"rainband nodes {cluster_token.strip()}".encode()).hexdigest()


def only_attaches(token: str) -> bool:
    """Whether it has the form of the node token, or of a joined machine's credential."""
    return is_of(MACHINE, token) or re.fullmatch(rf"{_NODE}[0-9a-f]{{64}}", token) is not None


def for_run(cluster_token: str, run_id: str, machine: str = "", joined_at: float = 0.0) -> str:
    """Without a machine, it is for the nodes that have not joined by an invitation.

    `joined_at` tells a machine from a revoked one of the same name.
    """
    signature = _sign(cluster_token, f"run {run_id} {machine} {joined_at!r}")
    return f"{_RUN}{run_id}_{signature}_{machine}"


def run_and_machine_in(token: str) -> tuple[str, str] | None:
    """Those that a run's credential claims to be for."""
    form = re.fullmatch(rf"{_RUN}([^_]+)_[0-9a-f]{{64}}_(.*)", token)
    return (form[1], form[2]) if form else None


def for_servers(credential: str, generation: int) -> str:
    """What the holder of a run's credential shows to servers, which never see the credential.

    A generation ends when it loses a server, so nothing that a server was shown outlasts it.
    """
    return _PASS + _sign(credential, f"generation {generation}")


def with_pass(security: Security, credential: str, generation: int) -> Security:
    """For calls to the servers of one generation."""
    return security.for_run(for_servers(credential, generation))


def is_for_servers(token: str) -> bool:
    return re.fullmatch(rf"{_PASS}[0-9a-f]{{64}}", token) is not None


def digest(token: str) -> bytes:
    """With it a server can recognize a pass, but not make one."""
    return hashlib.sha256(token.encode()).digest()[:16]


def _sign(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()
