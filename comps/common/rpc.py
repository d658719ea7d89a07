"""gRPC channels and servers, with the options that every link of the mesh needs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from .errors import BadInputError

# An image file travels as one message. Tensors are cut into frames and need far less.
MAX_MESSAGE_BYTES = 96 << 20

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Options: TypeAlias = list[tuple[str, int]]


def _shared_options(max_message_bytes: int, ping_ms: int) -> Options:
    return [
        ("grpc.max_send_message_length", max_message_bytes),
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", 20_000),
        # A call may be silent for minutes, as when an image is encoded; pings must go on meanwhile.
        ("grpc.http2.max_pings_without_data", 0),
    ]


def open_channel(address: str, max_message_bytes: int = MAX_MESSAGE_BYTES, ping_ms: int = 20_000) -> grpc.aio.Channel:
    options = [
        *_shared_options(max_message_bytes, ping_ms),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # Services start in any order, so a refused connection is retried soon.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Else a new channel inherits the back-off of an old one to the same address.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.aio.insecure_channel(address, options)


def new_server(max_message_bytes: int = MAX_MESSAGE_BYTES) -> grpc.aio.Server:
    options = [
        *_shared_options(max_message_bytes, ping_ms=20_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        # With it, two services on one port would split the callers between them and report nothing.
        ("grpc.so_reuseport", 0),
    ]
    return grpc.aio.server(options=options)


def describe(error: grpc.aio.AioRpcError) -> str:
    return error.details() or error.code().name


@contextlib.asynccontextmanager
async def refusing_bad_input(context: Context) -> AsyncIterator[None]:
    """Ends the call with INVALID_ARGUMENT if the block raises BadInputError."""
    try:
        yield
    except BadInputError as error:
        # The message travels in a header, and gRPC drops calls whose headers are large.
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])


async def write_all(call: Any, messages: "asyncio.Queue[Any]") -> None:
    """Writes a queue to a streaming call until the call ends. Whoever reads the call learns why it did."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while True:
            await call.write(await messages.get())
