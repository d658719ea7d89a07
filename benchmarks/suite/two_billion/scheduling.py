"""What the scheduler costs and saves at a real size. A round takes minutes, so these parts run a third as many."""

import asyncio
import contextlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from vlmesh.common import host

from .. import contestants
from ..figures import Figure, in_turns
from ..load import OUTPUT_TOKENS, Json, Server, Trace, new_prompt, wait
from ..report import Section
from .checkpoint import two_billion

LONG, SHORT, CHOICES, CLIENTS = 4000, 10, 8, 32
USUAL_STEPS = 16


def _reading(num_tokens: int) -> Json:
    return {"prompt": new_prompt(num_tokens), "max_tokens": 1, "return_token_ids": True}


async def _beside_a_stream(server: Server) -> tuple[float, float, float]:
    """The stream's usual and longest gaps, and the long prompt's time. The stream samples, so that no guess helps."""
    trace = Trace(time.perf_counter())
    stream = asyncio.create_task(server.ask(_reading(SHORT) | {"max_tokens": LONG, "temperature": 1}, trace))

    async def more_tokens(count: int) -> None:
        count += len(trace.arrivals)
        while len(trace.arrivals) < count:
            assert not stream.done(), stream.result()
            await asyncio.sleep(0.02)

    await more_tokens(USUAL_STEPS + 1)
    long = await server.ask(_reading(LONG))
    await more_tokens(1)
    stream.cancel()
    gaps = [later - earlier for earlier, later in itertools.pairwise(trace.arrivals)]
    return statistics.median(gaps[:USUAL_STEPS]), max(gaps), long.first_token_s


async def _choices_and_a_newcomer(server: Server, delay: float) -> tuple[float, float]:
    """The time until all choices have a token, and that of a short prompt that arrives meanwhile."""
    choices = asyncio.create_task(server.ask(_reading(LONG) | {"n": CHOICES}))
    await asyncio.sleep(delay)
    short, trace = await server.ask(_reading(SHORT)), await choices
    return trace.arrivals[-1] - trace.sent, short.first_token_s


def long_prompt(rounds: int) -> Section:
    rows = []
    with contestants.vlmesh("", str(two_billion())) as server:
        for _ in range(-(-rounds // 3)):
            beside = wait(_beside_a_stream(server))  # first, so that the scheduler starts cold
            alone = server.one(_reading(LONG)).first_token_s
            rows.append((*beside, alone, *wait(_choices_and_a_newcomer(server, alone / 2))))
    usual, longest, beside_stream, by_itself, choices, short = map(Figure, zip(*rows, strict=True))
    section = Section()
    section.table(f"A prompt of {LONG} tokens", "Seconds", "Over its time alone").extend(
        [name, f"{seconds:.1f}", f"{seconds / by_itself:.2f}"]
        for name, seconds in {"Alone": by_itself, "Beside a stream": beside_stream, f"`n={CHOICES}`": choices}.items()
    )
    waits = {"A stream's usual step": usual, "Its longest gap beside that prompt": longest}
    waits[f"The first token of a {SHORT}-token prompt that arrives halfway"] = short
    section.table("Others", "Seconds").extend([name, f"{seconds:.2f}"] for name, seconds in waits.items())
    return section


def pinned_stages(rounds: int) -> Section:
    section, cpus, model = Section(), host.cpus()[:2], str(two_billion())
    if len(cpus) < 2:
        raise SystemExit("two pinned stages need two cores")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        pipeline = stack.enter_context(contestants.pinned(cpus, model))
        servers = [stack.enter_context(contestants.pinned([cpu], model)) for cpu in cpus]
        for server in (pipeline, *servers):
            server.one(_reading(SHORT) | {"max_tokens": 4})

        def independent() -> float:
            started = time.perf_counter()
            list(threads.map(lambda server: server.text_rate(CLIENTS // 2), servers))
            return CLIENTS * OUTPUT_TOKENS / (time.perf_counter() - started)

        both = {"piped": lambda: pipeline.text_rate(CLIENTS), "apart": independent}
        piped, apart = in_turns(-(-rounds // 3), both, warm_up=False).values()
    section.table("Two servers, tokens/s", "Two stages, tokens/s", "Ratio").append(
        [f"{apart:.1f}", f"{piped:.1f}", f"{piped / apart:.2f}"]
    )
    return section
