"""What a dialect fills in: its routes, the shape of its errors, and a writer for the engine's events."""

import abc
import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator
from typing import ClassVar, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ... import timings
from ...engine.events import Delta, Events, Truncated, Usage, collect
from ...engine.generation import generate
from ...engine.prompting.prompts import Prompt, build_prompts
from ...engine.request import Request
from ...errors import ApiError
from ...http.replies import Reply, StreamFormat, WatchedResponse
from ...mesh.served_models import ServedModels
from ...mesh.upstream import Upstream
from ...settings import GatewaySettings
from .body import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def truncation_note(truncated: Truncated) -> Json:
    """Tells the client what its prompt has lost, if anything."""
    return {"truncated": truncated} if truncated else {}


def timings_note(usage: Usage) -> Json:
    """For an answer in one piece, and for the last event of a stream."""
    return {"timings": usage.timings}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorShape(BaseModel):
    @classmethod
    @abc.abstractmethod
    def of(cls, error: ApiError) -> Self: ...


class ErrorBody(ErrorShape):
    error: ErrorDetail

    @classmethod
    def of(cls, error: ApiError) -> Self:
        status = error.status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return cls(error=ErrorDetail(message=str(error), type=kind, param=error.param, code=error.code))


class Writer(StreamFormat):
    @abc.abstractmethod
    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        """The JSON of an answer in one piece."""

    @abc.abstractmethod
    def stream(self, events: Events) -> AsyncIterator[bytes]:
        """Each item is sent as one HTTP chunk."""


class Routes(abc.ABC):
    """A route's docstring is its description on /docs."""

    error_shape: ClassVar[type[ErrorShape]] = ErrorBody
    """Of all that fails on these paths, a wrong key included."""

    def __init__(self, settings: GatewaySettings, upstream: Upstream) -> None:
        self._settings = settings
        self._upstream = upstream
        self._models = ServedModels(settings.served_model_name, upstream)

    @abc.abstractmethod
    def add_to(self, router: APIRouter) -> None: ...

    def _for_model(self, request: Request, asked: str | None) -> tuple[Request, str]:
        """The request with the adapter that was asked for, if any, and the name that its answer has."""
        name, adapter = self._models.choose(asked)
        if adapter:
            timings.current().adapter = name
        return dataclasses.replace(request, adapter=adapter), name

    async def _prompt(self, request: Request) -> Prompt:
        """For its tokens alone: its images are let go."""
        with contextlib.ExitStack() as stack:
            (prompt,) = await build_prompts(request, request.tools.offered, self._upstream, self._settings, stack)
        return prompt

    def _answer(self, request: Request, writer: Writer, stream: bool) -> Response:
        async def work(reply: Reply) -> None:
            async with generate(request, self._upstream, self._settings) as events:
                if stream:
                    await reply.stream(writer.stream(events), writer)
                else:
                    choices, usage = await collect(events)
                    await reply.json(writer.whole(choices, usage) | timings_note(usage))

        return WatchedResponse(work)
