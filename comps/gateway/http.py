"""Reads request bodies within a limit, and stops a request's work when its client goes away."""

import codecs
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..common.service import run_together
from .errors import ApiError, as_api_error


class _ParsedRequest(Request):
    """Hands FastAPI a body that was already read and parsed."""

    def __init__(self, request: Request, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> Any:
        return self._value


async def _read_json(request: Request, limit: int) -> Any:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        # A web page can post other types to any local port without the browser asking first.
        raise ApiError(415, "the body must be JSON, sent with the header Content-Type: application/json")
    too_large = ApiError(413, f"the body is larger than {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body ended early") from None
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    try:
        # Unlike the json module, this limits nesting and refuses half a surrogate pair.
        return pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def json_route(max_body_bytes: int) -> type[APIRoute]:
    class JsonRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def handle(request: Request) -> Response:
                if request.method == "POST":
                    request = _ParsedRequest(request, await _read_json(request, max_body_bytes))
                return await handler(request)

            return handle

    return JsonRoute


class Reply:
    """Sends one JSON response, or a stream of events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._streaming = False

    async def json(self, value: object) -> None:
        await self._respond(Response(pydantic_core.to_json(value), media_type="application/json"))

    async def event(self, value: object) -> None:
        await self._write(pydantic_core.to_json(value), more=True)

    async def end_events(self) -> None:
        await self._write(b"[DONE]", more=False)

    async def fail(self, error: ApiError) -> None:
        if self._streaming:
            await self.event(error.body)
            await self.end_events()
        else:
            await self._respond(error.response())

    async def start_events(self) -> None:
        self._streaming = True
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def _write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})


class WatchedResponse(Response):
    """Does a request's work while watching its connection, streamed or not, and cancels it on a disconnect.

    What the work enters on the exit stack is closed when the response ends, whichever way it does.
    """

    def __init__(self, work: Callable[[Reply, contextlib.ExitStack], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def work() -> None:
            reply = Reply(scope, receive, send)
            try:
                with contextlib.ExitStack() as stack:
                    await self._work(reply, stack)
            except Exception as error:
                await reply.fail(as_api_error(error))

        await run_together(work(), watch())
