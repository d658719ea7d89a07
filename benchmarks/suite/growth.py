"""How speed changes with more stages, with a core for each stage, and with a longer prompt."""

import contextlib
import functools

from vlmesh.common import host

from . import contestants
from .figures import in_turns
from .load import PROMPT_TOKENS, new_prompt
from .report import Section

STAGES, CLIENTS = (1, 2, 3, 4), (1, 8)


def run(rounds: int) -> Section:
    section = Section()
    with contextlib.ExitStack() as stack:
        flags = f"{contestants.INT8} --pipeline-parallel-size"
        meshes = {count: stack.enter_context(contestants.vlmesh(f"{flags} {count}")) for count in STAGES}
        rates = in_turns(rounds, {(n, c): functools.partial(meshes[n].text_rate, c) for c in CLIENTS for n in STAGES})

        def first_token(num_tokens: int) -> float:
            body = {"prompt": new_prompt(num_tokens), "max_tokens": 1, "return_token_ids": True}
            return 1000 * meshes[2].one(body).first_token_s

        lengths = (PROMPT_TOKENS, 10 * PROMPT_TOKENS)
        short, long = in_turns(rounds, {n: functools.partial(first_token, n) for n in lengths}).values()
    section.table("Stages that share the cores", "1 client, tokens/s", "8 clients, tokens/s").extend(
        [str(count), *(f"{rates[count, clients]:.0f}" for clients in CLIENTS)] for count in STAGES
    )
    table = section.table("", "From", "To", "Ratio")
    if len(host.cpus()) > 1:
        with contestants.pinned(host.cpus()[:1]) as one, contestants.pinned(host.cpus()[:2]) as two:
            alone, piped = in_turns(rounds, {1: lambda: one.text_rate(32), 2: lambda: two.text_rate(32)}).values()
        name = "One pinned stage to two, 32 clients, tokens/s"
        table.append([name, f"{alone:.0f}", f"{piped:.0f}", f"{piped / alone:.2f}"])
    name = f"A prompt of {lengths[0]} tokens to {lengths[1]}, first token in ms"
    table.append([name, f"{short:.0f}", f"{long:.0f}", f"{long / short:.1f}"])
    return section
