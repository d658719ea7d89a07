"""Sends a list of requests to a private mesh, several at once, from code that may or may not run an event loop."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import httpx2
from tqdm import tqdm

from ..cli.client import Json, error_message
from ..cli.local.private import PrivateMesh
from ..common.errors import VlmeshError

BUSY_PAUSE_S = 0.5
MAX_BUSY_TRIES = 20
BAR_AFTER_S = 2.0

Call = Callable[[], tuple[str, Json]]
"""Gives a route and its body. It is asked in its turn, so that a long list's pictures are never all in memory."""


class RequestError(VlmeshError, ValueError):
    """One prompt of a list cannot be answered. `index` says which."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index

    def __str__(self) -> str:
        return "prompt {}: {}".format(*self.args)


def send_all(mesh: PrivateMesh, calls: Sequence[Call], show_progress: bool, may_refuse: bool = False) -> list[Json]:
    """The answers, in order. A failure or Ctrl-C cancels the rest. With `may_refuse`, a 400 is an answer."""
    with tqdm(total=len(calls), unit="prompt", disable=not show_progress, delay=BAR_AFTER_S) as bar:
        sending = _Sending(mesh, calls, bar.update, may_refuse)
        _run_aside(sending.run(mesh.settings.max_num_seqs))
    return [sending.answers[index] for index in range(len(calls))]


def _run_aside(work: Coroutine[Any, Any, None]) -> None:
    """In a thread and a loop of its own, since a notebook's is running already."""
    loop, done = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(work)
    task.add_done_callback(lambda _: loop.stop())

    def run() -> None:
        loop.run_forever()
        done.set()

    threading.Thread(target=run, daemon=True).start()
    try:
        done.wait()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        done.wait()
        loop.close()
    task.result()


class _Sending:
    def __init__(
        self, mesh: PrivateMesh, calls: Sequence[Call], on_answer: Callable[[], object], may_refuse: bool
    ) -> None:
        self.answers: dict[int, Json] = {}
        self._pending = enumerate(calls)
        self._on_answer = on_answer
        self._answered = (200, 400) if may_refuse else (200,)
        self._num_open = 0
        self._http = httpx2.AsyncClient(
            base_url=mesh.url,
            headers={"Authorization": f"Bearer {mesh.api_key}", "Content-Type": "application/json"},
            timeout=httpx2.Timeout(None, connect=30),  # an answer may take any time, and the gateway notices a hang
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )

    async def run(self, concurrency: int) -> None:
        try:
            async with self._http, asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(self._work())
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__

    async def _work(self) -> None:
        for index, call in self._pending:
            try:
                path, body = call()
                content = json.dumps(body)
            except (VlmeshError, OSError, ValueError, TypeError) as error:
                raise RequestError(index, str(error)) from error
            response = await self._post(path, content)
            if response.status_code not in self._answered:
                raise RequestError(index, error_message(response))
            self.answers[index] = response.json()
            self._on_answer()

    async def _post(self, path: str, content: str) -> httpx2.Response:
        """While our own other requests keep the mesh busy, waiting for them is no failed try."""
        tries = 0
        while True:
            self._num_open += 1
            try:
                response = await self._http.post(path, content=content)
            except httpx2.HTTPError as error:
                raise VlmeshError(f"the mesh does not answer: {str(error) or type(error).__name__}") from None
            finally:
                self._num_open -= 1
            tries += not self._num_open
            if response.status_code != 429 or tries >= MAX_BUSY_TRIES:
                return response
            await asyncio.sleep(BUSY_PAUSE_S)
