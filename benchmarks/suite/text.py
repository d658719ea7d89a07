"""SmolLM2 at 8 bits: output tokens per second, with the prompt's time included."""

import contextlib
import functools

from . import contestants
from .figures import in_turns
from .load import OUTPUT_TOKENS, prompts_for
from .report import Section

ONE, TWO, GENAI = "vlmesh, 1 stage", "vlmesh, 2 stages", "OpenVINO GenAI"
RELEASED = "The released commit, 2 stages"
CLIENTS = (1, 8, 32)
COMPARED = ((TWO, 1), (TWO, 8), (TWO, 32), (ONE, 1), (RELEASED, 1), (RELEASED, 8), (RELEASED, 32))


def run(rounds: int) -> Section:
    with contextlib.ExitStack() as stack:
        genai = stack.enter_context(contestants.genai())
        two_stages = f"{contestants.INT8} --pipeline-parallel-size 2"
        rates = {
            TWO: stack.enter_context(contestants.vlmesh(two_stages)).text_rate,
            RELEASED: stack.enter_context(contestants.released_vlmesh(two_stages)).text_rate,
            GENAI: lambda clients: genai(prompts=prompts_for(clients), clients=clients, max_tokens=OUTPUT_TOKENS),
            ONE: stack.enter_context(contestants.vlmesh(f"{contestants.INT8} --pipeline-parallel-size 1")).text_rate,
            "llama.cpp": stack.enter_context(contestants.llama_cpp()).text_rate,
            "Ollama": stack.enter_context(contestants.ollama()).text_rate,
        }
        # llama.cpp's Python server takes one request at a time and Ollama eight, so more clients would only queue.
        most = {"llama.cpp": 1, "Ollama": 8}
        keys = [(name, clients) for clients in CLIENTS for name in rates if clients <= most.get(name, clients)]
        figures = in_turns(rounds, {key: functools.partial(rates[key[0]], key[1]) for key in keys})
    names = sorted(rates, key=lambda name: name not in (ONE, TWO, RELEASED))
    labels = {clients: f"{clients} client" + "s" * (clients > 1) for clients in CLIENTS}
    section = Section(chart={labels[c]: {n: figures[n, c] for n in names if (n, c) in figures} for c in CLIENTS})
    section.table("Output tokens/s", *labels.values()).extend(
        [name, *(f"{figures[name, c]:.0f}" if (name, c) in figures else "" for c in CLIENTS)] for name in names
    )
    ratios = section.table("vlmesh / the fastest peer", "Peer", "Ratio")
    for name, clients in COMPARED:
        peers = [peer for peer in names[3:] if (peer, clients) in figures]
        best = max(peers, key=lambda peer: figures[peer, clients].median)
        ratio = figures[name, clients] / figures[best, clients]
        ratios.append([f"{name.removeprefix('vlmesh, ')}, {labels[clients]}", best, f"{ratio:.2f}"])
    return section
