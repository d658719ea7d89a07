"""Copies between the host and a GPU that do not hold up the thread that queues the kernels.

They go through pinned memory from torch's cache, which reuses a buffer only once its copy is done.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ....common.rpc.tensors import BFLOAT16, Array
from ....layers.in_torch import to_tensor


def upload(array: Array, device: torch.device) -> Tensor:
    """On a CPU the result shares the array's memory."""
    tensor = to_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_into(target: Tensor, array: Array) -> None:
    target.copy_(to_tensor(array).pin_memory() if target.is_cuda else to_tensor(array), non_blocking=True)


def upload_aside(array: Array, device: torch.device) -> Callable[[], Tensor]:
    """Copies on another stream, while layers compute. Kernels queued after the result is called wait for the copy."""
    if device.type != "cuda":
        return lambda: torch.from_numpy(array)
    stream = side_stream(device)
    with torch.cuda.stream(stream):
        tensor = upload(array, device)

    def arrived() -> Tensor:
        user = torch.cuda.current_stream(device)
        user.wait_stream(stream)
        tensor.record_stream(user)
        return tensor

    return arrived


def download(tensor: Tensor, widen: bool = True) -> Array:
    """As float32, unless it is to stay as it is. It waits for the GPU."""
    tensor = tensor.float() if widen else tensor
    if tensor.is_cuda:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def queued_work(device: torch.device) -> Callable[[], None]:
    """The result waits, on any thread, for what this one has queued so far."""
    return torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None


@functools.cache
def side_stream(device: torch.device, purpose: str = "copies") -> torch.cuda.Stream:
    """Always the same for one purpose, since torch keeps freed memory and a cuBLAS workspace for each stream."""
    return torch.cuda.Stream(device)
