"""2B on two stages beside the released commit, llama.cpp and the machine's limits."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from support.installs import Install, checkout, released
from support.mesh import serve
from vlmesh import kernels

from .. import contestants
from ..figures import Figure, in_turns
from ..load import OUTPUT_TOKENS, PROMPT_TOKENS, new_prompt, tokenizer
from ..report import Section
from .checkpoint import LAYER_WEIGHTS, STEP_WEIGHTS, two_billion, two_billion_as
from .limits import Limits

SHORT, DECODED, LONG, CLIENTS = 8, 48, 512, 8
DECODING, PROMPT, MANY = "Decoding, 1 client", f"A prompt of {LONG} tokens", f"{CLIENTS} clients"
OURS, RELEASED, LLAMA_CPP, LIMIT = "vlmesh", "The released commit", "llama.cpp, q8_0", "The machine's limit"

# Random weights repeat themselves, which guesses would profit from. The pool is small so that two meshes fit.
_FLAGS = "--pipeline-parallel-size 2 --num-speculative-tokens 0 --kv-cache-memory 512MiB --device cpu"

Contestant = dict[str, Callable[[], float]]
"""Tokens per second, by workload."""
Entries = dict[str, contextlib.AbstractContextManager[Contestant]]


@contextlib.contextmanager
def _mesh(
    install: Install, flags: str = "", env: dict[str, str] | None = None, model: Path | None = None
) -> Iterator[Contestant]:
    def body(num_prompt: int, num_output: int) -> dict[str, object]:
        return {"prompt": new_prompt(num_prompt), "max_tokens": num_output, "return_token_ids": True}

    def decoding() -> float:
        trace = server.one(body(SHORT, DECODED))
        return (trace.num_tokens - 1) / (trace.arrivals[-1] - trace.arrivals[0])

    flags, env = f"{_FLAGS} {flags} --log-level warning", install.environment() | (env or {})
    with serve(model or two_billion(), flags, env, program=install.command) as api:
        server = contestants.client_of(api)
        server.one(body(PROMPT_TOKENS, 4))
        yield {
            DECODING: decoding,
            PROMPT: lambda: LONG / server.one(body(LONG, 1)).first_token_s,
            MANY: lambda: server.rate([body(PROMPT_TOKENS, OUTPUT_TOKENS) for _ in range(CLIENTS)], CLIENTS),
        }


@contextlib.contextmanager
def _llama_cpp(kind: str) -> Iterator[Contestant]:
    def seconds(count: int, num_prompt: int, num_output: int, after_first: bool = False) -> float:
        prompts = [tokenizer().encode(new_prompt(num_prompt)).ids for _ in range(count)]
        return ask(prompts=prompts, max_tokens=num_output, after_first=after_first)

    with contestants.llama_cpp_library(two_billion(), kind) as ask:
        seconds(1, SHORT, 4)
        yield {
            DECODING: lambda: (DECODED - 1) / seconds(1, SHORT, DECODED, after_first=True),
            PROMPT: lambda: LONG / seconds(1, LONG, 1),
            MANY: lambda: CLIENTS * OUTPUT_TOKENS / seconds(CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS),
        }


def _limit(bits: int) -> contextlib.AbstractContextManager[Contestant]:
    """What reading the weights alone allows in decoding, and multiplying by them alone otherwise."""
    limits = Limits()
    per_output = STEP_WEIGHTS + LAYER_WEIGHTS * (PROMPT_TOKENS - 1) / OUTPUT_TOKENS
    return contextlib.nullcontext(
        {
            DECODING: lambda: limits.bytes_per_second() / (STEP_WEIGHTS * bits / 8),
            PROMPT: lambda: limits.products_per_second(bits) / LAYER_WEIGHTS,
            MANY: lambda: limits.products_per_second(bits) / per_output,
        }
    )


def _measure(rounds: int, workloads: list[str], entries: Entries) -> dict[tuple[str, str], Figure]:
    with contextlib.ExitStack() as stack:
        rates = {name: stack.enter_context(entry) for name, entry in entries.items()}
        figures = {}
        for workload in workloads:  # decoding is brief, and the memory's speed drifts within seconds
            turns = {(name, workload): rates[name][workload] for name in rates}
            figures |= in_turns(rounds if workload == DECODING else -(-rounds // 3), turns, warm_up=False)
    return figures


def _compare(
    section: Section, title: str, rounds: int, workloads: list[str], entries: Entries
) -> dict[tuple[str, str], Figure]:
    figures, others = _measure(rounds, workloads, entries), [name for name in entries if name != OURS]
    table = section.table(f"{title}, tokens/s", *workloads)
    table += [[name, *(f"{figures[name, w]:.1f}" for w in workloads)] for name in [OURS, *others]]
    for name in others:
        ratios = (f"{figures[OURS, w] / figures[name, w]:.2f}" for w in workloads)
        table.append([f"**vlmesh / {name[0].lower()}{name[1:]}**", *ratios])
    return figures


def _add_limits(section: Section, figures: dict[tuple[str, str], Figure], bits: int) -> None:
    section.table("The limits", "Measured").extend(
        [name, f"{Figure(rate * factor / 1e9 for rate in figures[LIMIT, workload]):.0f}"]
        for name, workload, factor in [
            ("Memory read, GB/s", DECODING, STEP_WEIGHTS * bits / 8),
            (f"Arithmetic at {bits} bits, GOP/s", PROMPT, 2 * LAYER_WEIGHTS),
        ]
    )


def at_int8(rounds: int) -> Section:
    section, mesh = Section(), functools.partial(_mesh, flags="--quantization int8")
    entries = {LIMIT: _limit(8), OURS: mesh(checkout()), LLAMA_CPP: _llama_cpp("q8_0"), RELEASED: mesh(released())}
    _add_limits(section, _compare(section, "At int8", rounds, [DECODING, PROMPT, MANY], entries), 8)
    return section


def at_four_bits(rounds: int) -> Section:
    section, peer, workloads = Section(), "llama.cpp, q4_0", [DECODING, PROMPT, MANY]
    ours = {
        "An AWQ checkpoint": _mesh(checkout(), model=two_billion_as("awq")),
        "A GPTQ checkpoint with act-order": _mesh(checkout(), model=two_billion_as("gptq-act-order")),
        "`--quantization int4`": _mesh(checkout(), "--quantization int4"),
    }
    figures = _measure(rounds, workloads, ours | {peer: _llama_cpp("q4_0")})
    section.table("At 4 bits, tokens/s", *workloads).extend(
        [name, *(f"{figures[name, w]:.1f}" for w in workloads)] for name in [*ours, peer]
    )
    section.table("Over llama.cpp's q4_0", *workloads).extend(
        [name, *(f"{figures[name, w] / figures[peer, w]:.2f}" for w in workloads)] for name in ours
    )
    return section


def with_no_flags(rounds: int) -> Section:
    section, entries = Section(), {LIMIT: _limit(16), OURS: _mesh(checkout()), RELEASED: _mesh(released())}
    _add_limits(section, _compare(section, "With no flags", rounds, [DECODING, PROMPT], entries), 16)
    if kernels.instruction_set().startswith("avx512"):
        # The release would choose bfloat16 by the CPU's flags, whatever OpenVINO is allowed.
        theirs = _mesh(released(), "--dtype float32", {"ONEDNN_MAX_CPU_ISA": "AVX2"})
        entries = {OURS: _mesh(checkout(), env={kernels.VARIABLE: "avx2"}), RELEASED: theirs}
        _compare(section, "Both held to AVX2", rounds, [PROMPT], entries)
    return section
