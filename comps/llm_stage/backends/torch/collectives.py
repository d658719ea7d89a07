"""What the tensor-parallel ranks of a stage do together."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.nn import functional

from .fallbacks import falling_back

_TIMEOUT = timedelta(minutes=10)


def join_group(devices: tuple[str, ...], rank: int, store_path: str) -> None:
    """Ranks share a host, so they meet in a file and talk over loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # else a rank's capture would wait for those of the others
    device = torch.device(devices[rank])
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{store_path}",
        rank=rank,
        world_size=len(devices),
        timeout=_TIMEOUT,
        device_id=device if device.type == "cuda" else None,
    )


def all_succeed(work: Callable[[], None], what: str, fallbacks: list[str], num_ranks: int) -> bool:
    """Each rank does work that needs no other, and all learn whether any has to do without `what`.

    They tell each other on the host, where the end of a rank is an error at once.
    """
    succeeded = torch.zeros(1, dtype=torch.int32)
    with falling_back(what, fallbacks):
        work()
        succeeded += 1
    if num_ranks > 1:
        distributed.all_reduce(succeeded)
    return int(succeeded) == num_ranks


def gather_logits(part: Tensor, vocab_size: int, num_ranks: int) -> Tensor:
    """Ranks may differ by a row of the head, so their parts are padded to one width for the exchange."""
    if num_ranks == 1:
        return part
    widths = [vocab_size * (rank + 1) // num_ranks - vocab_size * rank // num_ranks for rank in range(num_ranks)]
    padded = functional.pad(part, (0, max(widths) - part.shape[1]))
    parts = [torch.empty_like(padded) for _ in widths]
    if len(part):
        distributed.all_gather(parts, padded)
    return torch.cat([piece[:, :width] for piece, width in zip(parts, widths, strict=True)], dim=1)
