"""Gives each request an id, a span, timings and a log line. They hold nothing that the client wrote, but that id."""

import logging
import secrets
from collections.abc import Awaitable, Collection
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.telemetry import tracing
from ...common.telemetry.logs import is_request_id, request_id
from .. import metrics, timings
from .admission import PROBES
from .connection import IS_STREAM

log = logging.getLogger(__name__)

CLIENT_GONE = 499  # as in nginx
_OUTCOME = "vlmesh.outcome"


def note_outcome(scope: Scope, status: int) -> None:
    """How a request ended, which a stream's headers cannot tell. The first note counts."""
    scope.setdefault(_OUTCOME, status)


def _attributes(scheme: str, method: str, route: str, status: int) -> tracing.Attributes:
    """By OpenTelemetry's conventions, but with a path only if it is one of ours."""
    return {
        "url.scheme": scheme,
        "http.request.method": "_OTHER" if method == "other" else method,
        "http.response.status_code": status,
        **({} if route == "other" else {"http.route": route, "url.path": route}),
    }


def _server_timing(times: timings.Timings) -> bytes:
    phases = (f"{name};dur={value}" for name, value in times.milliseconds().items())
    return ", ".join([*phases, *(f"{name};desc={count}" for name, count in times.counts().items())]).encode()


def _log(fields: dict[str, object], times: timings.Timings, is_work: bool) -> None:
    if not is_work:
        log.debug("request", extra={"fields": fields | {"duration_ms": times.milliseconds()["duration"]}})
        return
    if times.adapter:
        metrics.ADAPTER_REQUESTS.labels(times.adapter).inc()
        fields = fields | {"adapter": times.adapter}
    log.info("request", extra={"fields": {**fields, **times.summary()}})
    for phase, seconds in times.seconds().items():
        metrics.PHASE_SECONDS.labels(phase).inc(seconds)


class RequestLog:
    def __init__(self, app: ASGIApp, routes: Collection[str]) -> None:
        self._app = app
        self._routes = routes
        for phase in timings.PHASES:  # a rate needs the zero before the first request
            metrics.PHASE_SECONDS.labels(phase)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        own_id = given if is_request_id(given := headers.get("x-request-id", "")) else secrets.token_hex(12)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = scope["path"] if scope["path"] in self._routes else "other"
        is_work, status = method == "POST" and not route.startswith("/page/"), None

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if status is None:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", own_id.encode())]
                if is_work and not scope.get(IS_STREAM):  # a stream's headers leave before the time is spent
                    message["headers"].append((b"server-timing", _server_timing(times)))
            return send(message)

        token = request_id.set(own_id)
        with tracing.span(f"{method} {route}", headers) as record, timings.measuring() as times:
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                outcome = scope.get(_OUTCOME, status or CLIENT_GONE)
                _log({"method": method, "route": route, "status": outcome}, times, is_work)
                record(_attributes(scope["scheme"], method, route, outcome), str(outcome) if outcome >= 500 else None)
                request_id.reset(token)
