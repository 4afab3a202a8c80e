"""Which kinds of caller may make which call. Whose run it is, the operations check."""

from collections.abc import AsyncIterator, Callable, Set
from typing import Any, TypeVar

import grpc

from rainband.errors import AuthError, ForbiddenError, RainbandError
from rainband.rpc.channels import HEALTH_CHECK, REFUSAL, status_of
from rainband.security import offered_token
from rainband_coordinator.accounts.identity import identify
from rainband_coordinator.decide.callers import PEOPLE, Caller, Role
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.serve.serving import Context

T = TypeVar("T")

_OPEN = (HEALTH_CHECK, "/rainband.v1.AccessService/Redeem")
_ADMINS = frozenset({Role.ADMIN})
_ADMITTED: dict[str, Set[Role]] = {
    "ControlService": PEOPLE,
    "ControlService/BackUp": _ADMINS,
    "SweepService": PEOPLE,
    "NodeService": {Role.ADMIN, Role.RUN},
    "NodeService/Attach": {Role.ADMIN, Role.MACHINE, Role.NODE},
    "AccessService/GetCaller": PEOPLE | {Role.MACHINE},
    "AccessService/ListUsers": PEOPLE,
    "AccessService/ListMachines": PEOPLE,
    "AccessService/Certify": {Role.MACHINE},
    "/grpc.health.v1.Health": PEOPLE,
    "/grpc.reflection.v1alpha.ServerReflection": PEOPLE,
}
"""By method, or else by service. All the rest is for admins."""


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    async def intercept_service(
        self, proceed: Callable[..., Any], call: grpc.HandlerCallDetails
    ) -> Any:
        if call.method in _OPEN:
            return await proceed(call)
        method = call.method.removeprefix("/rainband.v1.")
        service = method.rpartition("/")[0]
        admitted = _ADMITTED.get(method) or _ADMITTED.get(service, _ADMINS)
        caller = identify(self._coordinator, offered_token(call.invocation_metadata))
        if caller is None:
            return _refusing(AuthError(REFUSAL))
        if caller.role not in admitted:
            wanted = " or ".join(role.value for role in Role if role in admitted)
            return _refusing(ForbiddenError(f"this needs {wanted}, not {caller.role.value}"))
        return await proceed(call)


def caller_of(coordinator: Coordinator, context: Context) -> Caller:
    """As of now, so a long call can ask again."""
    if caller := identify(coordinator, offered_token(context.invocation_metadata() or ())):
        return caller
    raise AuthError(REFUSAL)


async def while_admitted(
    coordinator: Coordinator, context: Context, pieces: AsyncIterator[T]
) -> AsyncIterator[T]:
    """A transfer ends with its caller's credential, however long the caller holds it open."""
    async for piece in pieces:
        caller_of(coordinator, context)
        yield piece


def _refusing(error: RainbandError) -> Any:
    async def refuse(_: object, context: Context) -> None:
        await context.abort(*status_of(error))

    return grpc.stream_stream_rpc_method_handler(refuse)
