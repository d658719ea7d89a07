"""The longest gap between two tokens of a stream while a service fails: SmolLM2, standbys, default settings.

It exits with status 1 if a target is missed.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.mesh import SMOLLM, OpenRequest, serve

CHAT = [{"role": "user", "content": "Tell a long story about a lighthouse."}]
FAULTS = [
    ("llm-stage", 0, signal.SIGKILL, 10),
    ("llm-stage", 1, signal.SIGKILL, 10),
    ("llm-stage", 0, signal.SIGSTOP, 20),
    ("llm-stage", 0, signal.SIGTERM, 10),
    ("scheduler", 0, signal.SIGKILL, 10),
    ("scheduler", 0, signal.SIGSTOP, 20),
    ("scheduler", 0, signal.SIGTERM, 10),
]


def main() -> None:
    met = True
    with serve(SMOLLM, "--spare-stages 1 --standby-schedulers 1") as api:
        size = len(api.describe()["members"])
        print("| Service | Signal | Longest gap, s | Target, s |")
        for role, index, number, target in FAULTS:
            api.wait_until_whole(size)
            victim, arrivals = api.members(role)[index]["pid"], []
            for _ in OpenRequest(api, CHAT, max_tokens=300, temperature=0.7, seed=1).tokens():
                arrivals.append(time.monotonic())
                if len(arrivals) == 50:
                    os.kill(victim, number)
            if number == signal.SIGSTOP:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGCONT)
            gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
            met &= gap <= target and len(arrivals) == 300
            print(f"| {role} {index} | {number.name} | {gap:.1f} | {target} |", flush=True)
    print("all targets met" if met else "a target was missed")
    sys.exit(not met)


if __name__ == "__main__":
    main()
