"""Eight requests over four LoRA adapters, beside eight for their base, on the 2B shape. Run it on an idle machine."""

import functools
import itertools
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from overhead import OUTPUT_TOKENS, PROMPT_TOKENS, run_requests

from suite.figures import in_turns
from suite.report import Section, new_parser, publish
from suite.two_billion.checkpoint import two_billion
from support.adapters import random_adapter
from support.mesh import Api, serve

CLIENTS, ADAPTERS, RANK = 8, ("a", "b", "c", "d"), 16
WEIGHTS = {"As stored": "", "int4": "--quantization int4"}
# Random models repeat themselves, so guesses would nearly all be right.
FLAGS = "--served-model-name base --num-speculative-tokens 0 --max-model-len 1024 --log-level warning"


def throughput(api: Api, models: tuple[str, ...], rng: random.Random) -> float:
    """Output tokens per second, from the first request to the last token, so the prompts' time counts."""
    bodies: list[dict[str, object]] = [
        {"model": model, "prompt": rng.choices(range(100, 20000), k=PROMPT_TOKENS), "max_tokens": OUTPUT_TOKENS}
        for model in itertools.islice(itertools.cycle(models), CLIENTS)
    ]
    traces = run_requests(api, bodies)
    seconds = max(trace.arrivals[-1] for trace in traces) - min(trace.sent for trace in traces)
    return sum(trace.num_output_tokens for trace in traces) / seconds


def compare(model: Path, flags: str, rounds: int) -> list[str]:
    rng = random.Random(0)
    with serve(model, flags) as api:
        sides = {models: functools.partial(throughput, api, models, rng) for models in (ADAPTERS, ("base",))}
        adapted, base = in_turns(rounds, sides).values()
    return [f"{adapted:.1f}", f"{base:.1f}", f"{adapted / base:.2f}"]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", type=Path, help="A folder to serve in place of the 2B shape.")
    arguments = parser.parse_args()
    model = arguments.model or two_billion()
    section = Section(options=f"--rounds {arguments.rounds}" + f" --model {model.name}" * bool(arguments.model))
    table = section.table("Weights", "Four adapters, tokens/s", "Base, tokens/s", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        paths = [random_adapter(Path(folder, name), model, seed, RANK) for seed, name in enumerate(ADAPTERS)]
        modules = " ".join(f"{path.name}={path}" for path in paths)
        for name, flags in WEIGHTS.items():
            table.append([name, *compare(model, f"--lora-modules {modules} {FLAGS} {flags}", arguments.rounds)])
    publish("adapters", section, arguments.dry_run)


if __name__ == "__main__":
    main()
