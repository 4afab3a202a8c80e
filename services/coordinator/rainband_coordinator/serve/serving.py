"""What the servicers share: errors as gRPC statuses."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from rainband.errors import LimitError, RainbandError
from rainband.rpc.channels import status_of

Context = grpc.aio.ServicerContext[Any, Any]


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
