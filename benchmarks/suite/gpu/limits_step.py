"""What the device can do at best."""

from importlib.metadata import version

import torch

from vlmesh.common import host

from .job import Job
from .timing import seconds_of

_TRIES, _REPEATS = 5, 10


def run(job: Job) -> None:
    sizes, like = job.sizes, {"dtype": torch.bfloat16, "device": job.device}
    large = torch.randn(sizes.read_bytes // 2 // sizes.hidden, sizes.hidden, **like)
    row, square = torch.randn(1, sizes.hidden, **like), torch.randn(sizes.matrix_side, sizes.matrix_side, **like)
    reads = [large.sum, large.view(torch.float32).sum, lambda: row @ large.T]
    read_s = min(seconds_of(read, _REPEATS) for read in reads for _ in range(_TRIES))
    product_s = min(seconds_of(lambda: square @ square.T, _REPEATS) for _ in range(_TRIES))
    device = torch.cuda.get_device_name() if job.on_gpu else "No GPU, tiny sizes"
    libraries = [f"{name} {version(name)}" for name in ("torch", "triton", "transformers")]
    job.record(
        "limits",
        bytes_s=large.nbytes / read_s,
        flop_s=2 * sizes.matrix_side**3 / product_s,
        hardware=", ".join([device, f"{len(host.cpus())} cores", *libraries]),
    )
