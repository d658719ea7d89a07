"""Hands the scheduler's feed out to the sequences. A gateway that has fallen behind hands out several steps at once."""

import asyncio
import time
from collections.abc import Callable, Iterable

from ...v1.scheduler_pb2 import GenerateResponse
from ..errors import ApiError

Inbox = asyncio.Queue[GenerateResponse | ApiError]

# gRPC cannot say whether more messages wait, so after this much work for one feed it gets a pause to bring them.
BUSY_S = 0.002
PAUSE_SHARE = 0.25


class Inboxes:
    """An event costs about the same with one token or with ten, so joining a sequence's responses catches up."""

    def __init__(self) -> None:
        self._inboxes: dict[int, Inbox] = {}
        self._held: dict[int, GenerateResponse] = {}
        self._is_pausing = False

    def open(self, tag: int) -> Inbox:
        """It holds one sequence's responses at most."""
        inbox = self._inboxes[tag] = Inbox()
        return inbox

    def close(self, tag: int) -> None:
        self._inboxes.pop(tag, None)

    def feed(self, responses: Iterable[GenerateResponse]) -> None:
        for response in responses:
            held = self._held.setdefault(response.tag, response)
            if held is response:
                continue
            index = held.index
            if response.token_ids and response.index == index + len(held.token_ids) and not held.finish_reason:
                held.MergeFrom(response)
                held.index = index
            else:
                self._put(held)
                self._held[response.tag] = response
        if not self._is_pausing:
            self._hand_out()

    def fail(self, error: Callable[[], ApiError]) -> None:
        self._hand_out()
        for inbox in self._inboxes.values():
            inbox.put_nowait(error())

    def _put(self, response: GenerateResponse) -> None:
        if inbox := self._inboxes.get(response.tag):  # a call that was given up has none
            inbox.put_nowait(response)

    def _hand_out(self) -> None:
        self._is_pausing = False
        if self._held:
            for response in self._held.values():
                self._put(response)
            self._held.clear()
            asyncio.get_running_loop().call_soon(self._after_readers, time.thread_time())

    def _after_readers(self, started: float) -> None:
        """By CPU time, which other programs do not add to."""
        if (seconds := time.thread_time() - started) >= BUSY_S and not self._is_pausing:
            self._is_pausing = True
            asyncio.get_running_loop().call_later(seconds * PAUSE_SHARE, self._hand_out)
