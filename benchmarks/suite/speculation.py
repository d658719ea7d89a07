"""Two meshes that differ only in speculation answer the same requests for one client."""

import time
from collections.abc import Callable

from . import contestants
from .figures import Figure
from .load import Json, Server, manual, tokenizer
from .report import Section

SUBJECTS = ("a lighthouse", "an old dog", "the first snow", "a lost key", "a night train", "two rivals", "a garden")
PAIRS_PER_ROUND = 3


def _copying(ids: list[int], number: int) -> Json:
    passage = ids[400 * number : 400 * number + 112]
    return {"prompt": "\n\n".join(map(tokenizer().decode, (passage, passage[:14]))), "max_tokens": 96}


def _prose(number: int) -> Json:
    question = f"Write a short story about {SUBJECTS[number % len(SUBJECTS)]}."
    return {"messages": [{"role": "user", "content": question}], "max_tokens": 96, "temperature": 0.8, "seed": number}


def _compare(servers: list[Server], request: Callable[[int], Json], rounds: int) -> tuple[list[Figure], int]:
    """The servers take turns request by request, since a cost of 3% is less than a machine drifts in a round."""
    rates, num_equal = [Figure(), Figure()], 0
    for first in range(0, rounds * PAIRS_PER_ROUND, PAIRS_PER_ROUND):
        tokens, seconds = [0, 0], [0.0, 0.0]
        for number in range(first, first + PAIRS_PER_ROUND):
            texts = set()
            for side in (number % 2, 1 - number % 2):
                trace = servers[side].one(request(number))
                tokens[side] += trace.num_tokens
                seconds[side] += time.perf_counter() - trace.sent
                texts.add(trace.text)
            num_equal += len(texts) == 1
        for rate, count, spent in zip(rates, tokens, seconds, strict=True):
            rate.append(count / spent)
    return rates, num_equal


def run(rounds: int) -> Section:
    section, ids = Section(), manual()
    table = section.table("Answers", "Off, tokens/s", "On, tokens/s", "Equal answers", "On / off", "Target")
    with contestants.vlmesh(contestants.INT8) as off, contestants.vlmesh("--quantization int8") as on:
        for server in (off, on):
            server.text_rate(1)
        for name, request, target in (
            ("Copy the prompt", lambda n: _copying(ids, n), 1.5),
            ("Sampled prose", _prose, 0.97),
        ):
            (without, with_), num_equal = _compare([off, on], request, rounds)
            equal = f"{num_equal} of {rounds * PAIRS_PER_ROUND}"
            table.append([name, f"{without:.0f}", f"{with_:.0f}", equal, *section.at_least(with_ / without, target)])
    return section
