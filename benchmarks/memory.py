"""Peak memory of each stage, loading included, beside its weights and beside what `vlmesh plan` predicts.

It serves random weights of InternVL2-2B's real shape at bfloat16 on four stages, and asks about one picture.
It needs 5 GB in TMPDIR. Then it serves the 2B decoder on two stages with no other flags, also as AWQ.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from suite.report import Section, new_parser, publish
from suite.two_billion.checkpoint import two_billion, two_billion_as
from support.internvl import real_config, write_random
from support.mesh import serve, vlmesh
from support.pictures import noise, user

# The prompt fills the pool, so that all of it is resident.
FLAGS = "--pipeline-parallel-size 4 --dtype bfloat16 --device cpu --max-model-len 1280 --kv-cache-memory 40MiB"


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure(folder: Path, flags: str) -> Section:
    plan = json.loads(vlmesh("plan", folder, *flags.split(), "--json").stdout)
    with serve(folder, flags) as api:
        api.chat([user(noise(1344, 448), "What is in this picture?", detail="auto")])
        stages = api.members("llm-stage")
        peaks = [peak_bytes(member["pid"]) for member in [*stages, *api.members("vision-encoder")]]
    names = [f"Stage {s['index']}, layers {s['layers'][0]}:{s['layers'][1]}, {s['backend']}" for s in stages]
    section = Section()
    section.table("Service", "Weights, MB", "Peak, MB", "Planned / peak").extend(
        [name, f"{planned['weight_bytes'] / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{planned['peak_bytes'] / peak:.2f}"]
        for name, peak, planned in zip([*names, "Encoder"], peaks, [*plan["stages"], plan["encoder"]], strict=True)
    )
    return section


def measure_defaults(folder: Path, num_tokens: int = 1024) -> list[str]:
    """Both figures leave out the KV pool: the plan all of it, and the peak what the prompt wrote."""
    flags = "--pipeline-parallel-size 2 --device cpu"
    planned = json.loads(vlmesh("plan", folder, *flags.split(), "--json").stdout)["stages"]
    with serve(folder, flags) as api:
        api.complete(list(range(100, 100 + num_tokens)), max_tokens=2)
        peak = sum(peak_bytes(member["pid"]) for member in api.members("llm-stage"))
    peak -= sum(num_tokens * stage["kv_cache_bytes"] // stage["kv_cache_tokens"] for stage in planned)
    plan = sum(stage["peak_bytes"] - stage["kv_cache_bytes"] for stage in planned)
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return [f"{stored / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / stored:.2f}", f"{plan / peak:.2f}"]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--folder", type=Path, help="Keep the random checkpoint here, for another run.")
    parser.add_argument("--flags", default="", help="More flags for `serve` and `plan`. It implies --dry-run.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "config.json").exists():
            write_random(folder, real_config("2B"), "bfloat16")
        section = measure(folder, f"{FLAGS} {arguments.flags}")
    decoders = {"2B": two_billion(), "2B as AWQ": two_billion_as("awq")}
    section.table("Two stages, no flags", "Checkpoint, MB", "Peak, MB", "Peak / checkpoint", "Planned / peak").extend(
        [name, *measure_defaults(folder)] for name, folder in decoders.items()
    )
    publish("memory", section, arguments.dry_run or bool(arguments.flags))


if __name__ == "__main__":
    main()
