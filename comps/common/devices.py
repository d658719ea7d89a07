"""The GPUs that this process may use."""

import ctypes
import functools
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

from . import runtimes
from .errors import VlmeshError
from .settings import DeviceSettings

log = logging.getLogger(__name__)

GPU_RUNTIME_BYTES = 600_000_000  # a CUDA context, library workspaces and NCCL's buffers

_PROBE = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
oldest = min((int(arch[3:].rstrip("af")) for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"), default=0)
print(json.dumps([[c.name, c.total_memory, c.major >= 8, 10 * c.major + c.minor >= oldest] for c in cards]))
"""


@dataclass(frozen=True)
class Gpu:
    index: int
    """Among those that CUDA_VISIBLE_DEVICES leaves."""

    name: str
    memory_bytes: int
    has_bfloat16: bool = True
    has_kernels: bool = True
    """False if the card is older than any that this build of torch was made for."""


@functools.cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Asks torch in a child process, which spares the caller torch's size and a CUDA context.

    NVML would not do: it knows neither CUDA_VISIBLE_DEVICES nor whether this build of torch can use a card.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    if runtimes.missing(["torch"]):  # a driver without a card is no reason to install it
        count = ctypes.c_int()
        if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
            return ()
        runtimes.require(["torch"], "this machine's GPU")
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        log.warning("CUDA is installed but does not work: %s", probe.stderr.strip().rpartition("\n")[2])
        return ()
    return tuple(Gpu(index, *card) for index, card in enumerate(json.loads(probe.stdout.splitlines()[-1])))


def gpus_for(device: str) -> tuple[Gpu, ...]:
    """All that --device allows."""
    gpus = () if device == "cpu" else visible_gpus()
    if device == "cuda" and not gpus:
        raise VlmeshError("--device cuda: no GPU is visible; check the driver and CUDA_VISIBLE_DEVICES")
    if old := next((gpu for gpu in gpus if not gpu.has_kernels), None):
        raise VlmeshError(
            f"this build of torch has no kernels for GPU {old.index}, {old.name}; install one for an older CUDA, "
            "hide the card with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    return gpus


def select_gpus(settings: DeviceSettings, count: int) -> tuple[Gpu, ...]:
    """A service's GPUs, one per rank; none if it is to run on the CPU."""
    gpus = gpus_for("cuda" if settings.gpus else settings.device)
    if not gpus:
        return ()
    indexes = [int(index) for index in settings.gpus.split(",")] if settings.gpus else list(range(count))
    if not len(indexes) == len(set(indexes)) == count or max(indexes) >= len(gpus):
        raise VlmeshError(f"{count} different GPU(s) are needed, but {indexes} were chosen of {len(gpus)} visible")
    return tuple(gpus[index] for index in indexes)


def pin_exact_sizes() -> None:
    """Keeps torch from rounding pinned tensors up to a power of two. An older one would refuse to start instead."""
    if tuple(map(int, metadata.version("torch").split(".")[:2])) >= (2, 16):
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "pinned_max_round_threshold_mb:1")
    else:
        log.warning("before torch 2.16, offloaded layers may take up to twice their size in host memory")
