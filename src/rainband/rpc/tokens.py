"""The forms of tokens other than the cluster's own, which may be any text."""

import hmac
import re
import secrets

USER, MACHINE, _RUN = "rbu_", "rbm_", "rbr_"


def new(kind: str) -> str:
    return kind + secrets.token_urlsafe(32)


def is_of(kind: str, token: str) -> bool:
    return re.fullmatch(rf"{kind}[\w-]{{43}}", token, re.ASCII) is not None


def for_run(cluster_token: str, run_id: str) -> str:
    """It is derived, so the coordinator stores none and a restart changes none."""
    signature = hmac.new(cluster_token.encode(), f"run {run_id}".encode(), "sha256")
    return f"{_RUN}{run_id}_{signature.hexdigest()}"


def run_named_in(token: str) -> str | None:
    """The run that it claims to be for."""
    form = re.fullmatch(rf"{_RUN}(\w+)_[0-9a-f]{{64}}", token, re.ASCII)
    return form[1] if form else None
