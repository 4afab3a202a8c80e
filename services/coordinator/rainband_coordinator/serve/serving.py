"""What the two servicers share: the token check, and errors as gRPC statuses."""

import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from rainband.errors import LimitError, RainbandError
from rainband.rpc.channels import REFUSAL, is_admitted, status_of
from rainband.security import Security

Context = grpc.aio.ServicerContext[Any, Any]


class RequireToken(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(
        self, proceed: Callable[..., Any], call: grpc.HandlerCallDetails
    ) -> Any:
        if is_admitted(self._security, call):
            return await proceed(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)


@asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RainbandError as error:
        await context.abort(*status_of(error))
    except (OSError, sqlite3.DatabaseError) as error:
        await context.abort(*status_of(storage_error(error)))


def storage_error(error: Exception) -> RainbandError:
    reason = getattr(error, "strerror", None) or error
    return LimitError(f"the coordinator cannot use its --state folder: {reason}")
