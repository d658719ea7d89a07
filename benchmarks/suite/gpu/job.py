"""What a step is given: the sizes to run at, and the file that it adds its results to."""

import ctypes
import functools
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]

SHIPPED_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
TOP_P_ONLY = {"temperature": 0.7, "top_k": 0, "top_p": 0.8}
MANY = 64
DECODING = {
    "1 client": (1, SHIPPED_SAMPLING),
    f"{MANY} clients": (MANY, SHIPPED_SAMPLING),
    f"{MANY} clients, top_p only": (MANY, TOP_P_ONLY),
}


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    positions: int
    prompt: int
    """Before the `output` tokens of a decoding client."""

    output: int
    long_prompt: int
    num_long_prompts: int
    tower_layers: int
    tower_hidden: int
    tile: int
    read_bytes: int
    matrix_side: int
    experts: int = 0
    """With `mlp` as the width of each."""

    active_experts: int = 0

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp)

    def step_bytes(self, sequences: int, context: float) -> float:
        """What a decoding step must read at 16 bits: the layers, the head, and every sequence's keys and values."""
        cached = sequences * context * self.layers * 2 * self.kv_heads * self.head_dim
        return 2 * (self.layer_weights + self.vocabulary * self.hidden + cached)

    def flop_per_token(self, length: float) -> float:
        """Of a prompt of that length. Attention counts only the causal half."""
        return 2 * self.layer_weights + 2 * self.layers * self.heads * self.head_dim * length


_REAL_AND_TINY = {  # Qwen3-VL-8B's decoder, and InternViT-300M
    "layers": (36, 2),
    "hidden": (4096, 64),
    "mlp": (12288, 128),
    "heads": (32, 4),
    "kv_heads": (8, 2),
    "head_dim": (128, 16),
    "vocabulary": (151936, 1024),
    "positions": (262144, 256),
    "prompt": (512, 20),
    "output": (256, 16),
    "long_prompt": (2048, 48),
    "num_long_prompts": (16, 4),
    "tower_layers": (24, 2),
    "tower_hidden": (1024, 64),
    "tile": (448, 56),
    "read_bytes": (8 << 30, 8 << 20),
    "matrix_side": (8192, 128),
}
REAL, TINY = (Sizes(**{name: pair[which] for name, pair in _REAL_AND_TINY.items()}) for which in (0, 1))
MIXTURES = {  # 8 of Qwen3-30B-A3B's 48 layers
    REAL: replace(REAL, layers=8, hidden=2048, mlp=768, kv_heads=4, experts=128, active_experts=8),
    TINY: replace(TINY, mlp=32, experts=4, active_experts=2),
}


@functools.cache
def _has_gpu() -> bool:
    """Asks the driver, which takes no import of torch and makes no context."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)) and count.value > 0


@dataclass(frozen=True)
class Job:
    results: str
    weights: str
    rounds: int
    flags: str

    @property
    def on_gpu(self) -> bool:
        return _has_gpu()

    @property
    def device(self) -> str:
        return "cuda:0" if self.on_gpu else "cpu"

    @property
    def sizes(self) -> Sizes:
        return REAL if self.on_gpu else TINY

    @property
    def serve_flags(self) -> str:
        """A CPU is told what a GPU would choose."""
        return (
            self.flags if self.on_gpu else f"--backend torch --dtype bfloat16 --pipeline-parallel-size 1 {self.flags}"
        )

    @property
    def has_weights(self) -> bool:
        return Path(self.weights, "config.json").exists()

    def record(self, name: str, **values: object) -> None:
        print(f"RESULT {name}: {json.dumps(values)}", flush=True)
        with Path(self.results, "results.jsonl").open("a") as file:
            print(json.dumps({"name": name, "tiny": not self.on_gpu, "flags": self.flags} | values), file=file)

    def measure(self, name: str, once: Callable[[], dict[str, float]], warm_up: bool = True) -> None:
        """Records each value's median over the rounds."""
        rounds = [once() for _ in range(warm_up + self.rounds)][warm_up:]
        self.record(name, **{key: float(f"{statistics.median(r[key] for r in rounds):.5g}") for key in rounds[0]})

    def decoded(self, sequences: int, tokens: int, seconds: float, context: float) -> dict[str, float]:
        """`context` is the mean length of the sequences while the tokens were made."""
        rate = tokens / seconds
        return {"tokens_s": rate, "bytes_s": rate / sequences * self.sizes.step_bytes(sequences, context)}

    def prompted(self, lengths: list[int], seconds: float) -> dict[str, float]:
        flop = sum(length * self.sizes.flop_per_token(length) for length in lengths)
        return {"tokens_s": sum(lengths) / seconds, "flop_s": flop / seconds}


def read_results(*folders: str) -> Results:
    """The last of each name."""
    files = [file for folder in folders if (file := Path(folder, "results.jsonl")).exists()]
    return {result["name"]: result for file in files for result in map(json.loads, file.read_text().splitlines())}
