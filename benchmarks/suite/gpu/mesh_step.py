"""`vlmesh serve` with default flags, over REST."""

import contextlib
import functools
import io
import statistics
import time
from collections.abc import Iterator

import psutil

from support.mesh import Api, serve

from .clients import chat_together
from .job import DECODING, SHIPPED_SAMPLING, Job
from .words import Prompts

_FRAME_TOKENS = 3  # that the chat template adds


class _Load:
    def __init__(self, job: Job, api: Api) -> None:
        self._job, self._url, self._prompts = job, api.url, Prompts(job.sizes.vocabulary)
        self._processes = {member["role"]: psutil.Process(member["pid"]) for member in api.describe()["members"]}

    def _texts(self, count: int, length: int) -> list[str]:
        return [self._prompts.text(length - _FRAME_TOKENS) for _ in range(count)]

    def _cpu_seconds(self) -> dict[str, float]:
        return {role: sum(self._processes[role].cpu_times()[:2]) for role in ("gateway", "scheduler")}

    def decode(self, clients: int, sampling: dict[str, float]) -> dict[str, float]:
        """From when all have their first token until the first has its last."""
        sizes, before = self._job.sizes, self._cpu_seconds()
        asked = {} if sampling == SHIPPED_SAMPLING else sampling
        streams, own_s = chat_together(self._url, self._texts(clients, sizes.prompt), max_tokens=sizes.output, **asked)
        cpu_s = {role: after - before[role] for role, after in self._cpu_seconds().items()} | {"clients": own_s}
        start, end = max(s.arrivals[0] for s in streams), min(s.arrivals[-1] for s in streams)
        if end <= start:  # a tiny model answers the first before the last has asked
            assert not self._job.on_gpu, "the clients never decoded all at once"
            start, end = min(s.sent for s in streams), max(s.arrivals[-1] for s in streams)
        contexts = [s.prompt_tokens + n for s in streams for n, at in enumerate(s.arrivals) if start < at <= end]
        costs = {f"{role}_cpu_us": 1e6 * seconds / (clients * sizes.output) for role, seconds in cpu_s.items()}
        return self._job.decoded(clients, len(contexts), end - start, statistics.mean(contexts)) | costs

    def prompt(self, count: int) -> dict[str, float]:
        streams, _ = chat_together(self._url, self._texts(count, self._job.sizes.long_prompt), max_tokens=1)
        seconds = max(s.arrivals[0] for s in streams) - min(s.sent for s in streams)
        return self._job.prompted([s.prompt_tokens for s in streams], seconds) | {"seconds": seconds}


@contextlib.contextmanager
def _without_request_lines() -> Iterator[None]:
    """The mesh's log is shown when it ends, and hundreds of those would bury the rest."""
    log = io.StringIO()
    try:
        with contextlib.redirect_stderr(log):
            yield
    finally:
        print(*(line for line in log.getvalue().splitlines() if "status=200" not in line), sep="\n")


def run(job: Job) -> None:
    started = time.monotonic()
    with _without_request_lines(), serve(job.weights, job.serve_flags) as api:
        ready_s, load = time.monotonic() - started, _Load(job, api)
        job.record("start", ready_s=ready_s, first_prompt_s=load.prompt(1)["seconds"])
        # No round is left out: a stage that reports ready has nothing more to compile.
        for name, (clients, sampling) in DECODING.items():
            job.measure(f"mesh {name}", functools.partial(load.decode, clients, sampling), warm_up=False)
        job.measure("mesh prompts", lambda: load.prompt(job.sizes.num_long_prompts), warm_up=False)
        job.measure("mesh one prompt", lambda: load.prompt(1), warm_up=False)
        fallbacks = [reason for stage in api.members("llm-stage") for reason in stage["fallbacks"]]
        assert not fallbacks, fallbacks
