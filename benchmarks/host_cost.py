"""What gateway and scheduler cost for each token, behind a stand-in for a GPU. Run it on an idle machine."""

import os
import secrets
import sys
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from suite.figures import Figure
from suite.gpu.clients import chat_together
from suite.load import new_prompt
from suite.report import Section, new_parser, publish
from support.cluster import Cluster
from support.mesh import SMOLLM, Api

CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 512, 256
STEP_S = 0.007
STAND_IN = [sys.executable, Path(__file__).with_name("suite") / "workers" / "stand_in_stage.py"]


def one_round(api: Api) -> dict[str, float]:
    processes = {role: psutil.Process(api.members(role)[0]["pid"]) for role in ("gateway", "scheduler")}
    prompts = [new_prompt(PROMPT_TOKENS) for _ in range(CLIENTS)]
    before = {role: sum(process.cpu_times()[:2]) for role, process in processes.items()}
    streams, own_s = chat_together(api.url, prompts, max_tokens=OUTPUT_TOKENS)
    cpu_s = {role: sum(process.cpu_times()[:2]) - before[role] for role, process in processes.items()}
    start, end = max(s.arrivals[0] for s in streams), min(s.arrivals[-1] for s in streams)
    rate = sum(start < arrival <= end for stream in streams for arrival in stream.arrivals) / (end - start)
    return {"Tokens/s": rate, "Share of the stage's own rate, %": 100 * rate * STEP_S / CLIENTS} | {
        f"CPU time of the {role} for a token, µs": 1e6 * seconds / (CLIENTS * OUTPUT_TOKENS)
        for role, seconds in (cpu_s | {"clients": own_s}).items()
    }


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments, section = parser.parse_args(), Section()
    os.environ.update(VLMESH_MESH_TOKEN=secrets.token_hex(24), VLMESH_LOG_LEVEL="warning")
    with Cluster(SMOLLM, [], images=False) as cluster:
        cluster.start(SMOLLM, STEP_S, program=STAND_IN)
        api = cluster.schedule(1)
        _, *rounds = (one_round(api) for _ in range(1 + arguments.rounds))
    table = section.table(f"{CLIENTS} streams, steps of {1000 * STEP_S:g} ms", "Measured")
    table.extend([name, f"{Figure(values[name] for values in rounds):.0f}"] for name in rounds[0])
    publish("host", section, arguments.dry_run)


if __name__ == "__main__":
    main()
