"""Peak memory of each stage, loading included, beside its weights and beside what `vlmesh plan` predicts.

It serves random weights of InternVL2-2B's real shape at bfloat16 on four stages, and asks about one picture.
It needs 5 GB in TMPDIR, and exits with status 1 if a target is missed.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.internvl import real_config, write_random
from support.mesh import serve, vlmesh
from support.pictures import noise, user

# The prompt fills the pool, so that all of it is resident.
FLAGS = "--pipeline-parallel-size 4 --dtype bfloat16 --device cpu --max-model-len 1280 --kv-cache-memory 40MiB"
ALLOWANCE = 600e6


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure(folder: Path, flags: str) -> bool:
    plan = json.loads(vlmesh("plan", folder, *flags.split(), "--json").stdout)
    with serve(folder, flags) as api:
        started = time.monotonic()
        usage = api.chat([user(noise(1344, 448), "What is in this picture?", detail="auto")])["usage"]
        print(
            f"{usage['prompt_tokens']} tokens in, {usage['completion_tokens']} out: {time.monotonic() - started:.0f} s"
        )
        stages = [(stage, peak_bytes(stage["pid"])) for stage in api.members("llm-stage")]
        encoder = peak_bytes(api.members("vision-encoder")[0]["pid"])
    print("| Stage | Layers | Back end | Weights, MB | Peak, MB | Peak / limit | Planned / peak |")
    met = True
    for (stage, peak), planned in zip(stages, plan["stages"], strict=True):
        limit = 1.2 * stage["weight_bytes"] + stage["kv_cache_bytes"] + ALLOWANCE
        met &= peak <= limit and abs(planned["peak_bytes"] / peak - 1) <= 0.15
        print(
            f"| {stage['index']} | {stage['layers'][0]}:{stage['layers'][1]} | {stage['backend']} "
            f"| {stage['weight_bytes'] / 1e6:.0f} | {peak / 1e6:.0f} | {peak / limit:.2f} "
            f"| {planned['peak_bytes'] / peak:.2f} |"
        )
    print(f"encoder: peak {encoder / 1e6:.0f} MB, planned / peak {plan['encoder']['peak_bytes'] / encoder:.2f}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the random checkpoint here, for another run")
    parser.add_argument("--flags", default="", help="more flags for `serve` and `plan`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "config.json").exists():
            write_random(folder, real_config("2B"), "bfloat16")
        met = measure(folder, f"{FLAGS} {arguments.flags}")
    print("all targets met" if met else "a target was missed")
    sys.exit(not met)


if __name__ == "__main__":
    main()
