"""The whole of a stage on torch, or one of its tensor-parallel ranks.

A rank holds some of the heads, of the MLP's width and of the head's rows. Ranks sum their parts twice per layer.
"""

import functools
import gc
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ....common import host
from ....common.rpc.tensors import Array
from ....layers.decoder import Head, Stack
from ....planning.pools import Pools
from ...rounding.widths import rounding_of
from ...sampling.logits import HostLogits, Logits
from ...weights import StageWeights
from ...weights.adapters import adapters_beside
from ..base import Backend, BackendConfig, Batch, Stretch
from .collectives import all_succeed, gather_logits
from .cross import ImageCache
from .layers import Layers, count_bytes, load_head, load_layer
from .low_ranks import load_low_ranks
from .ops import Memory, Observer, TorchOps, run_layers
from .pools import LayerPools
from .quantised.loading import MatrixLoader
from .quantised.product import WIDENED_VALUES
from .transfers import download, queued_work, upload
from .unit_copies import export_rows, import_rows

if TYPE_CHECKING:  # a torch for CPUs comes without Triton
    from .cuda.fused import Fused

log = logging.getLogger(__name__)


class Decoder(Backend):
    observer: Observer | None = None
    fused: "Fused | None" = None

    def __init__(self, config: BackendConfig, weights: StageWeights, rank: int = 0) -> None:
        self._config, self._rank, num_ranks = config, rank, len(config.devices)
        self._spec = config.spec.for_rank(num_ranks)
        self.device = torch.device(config.devices[rank])
        _prepare_device(self.device, config)
        precision = config.precision
        weight_dtype: torch.dtype = getattr(torch, precision.weights or precision.arithmetic)
        self._kv_dtype: torch.dtype = getattr(torch, precision.kv_cache)
        self.images = ImageCache(self._kv_dtype)
        self._memory = Memory(
            self.device, getattr(torch, precision.arithmetic), num_ranks, config.block_size, self.images
        )
        stack = Stack.of(self._spec, config.layers)
        self._pools = LayerPools(stack.layers, config.block_size, self._kv_dtype)
        self._final_states = torch.empty(0, config.spec.hidden_size)
        self._await_prompts: Callable[[], None] = lambda: None
        rounding = functools.partial(
            rounding_of, quantization=precision.quantization, num_layers=config.spec.num_layers
        )
        loader = MatrixLoader(weights, weight_dtype, rounding, self.device)
        load = functools.partial(load_layer, loader, rank)
        self._layers = Layers(load, stack.layers, self.device, config.num_offloaded_layers)
        self._top = load_head(loader, weights, self.device) if config.has_head else {}
        self.weight_bytes = self._layers.num_bytes + count_bytes(self._top)
        linears = [linear for layer in stack.layers for linear in layer.linears]
        if config.has_head:
            self._head = Head.of(self._spec)
            linears.append(self._head.linear)
        adapters = adapters_beside(weights, config.adapters.values())
        self._memory.low_ranks = load_low_ranks(adapters, weights, linears, self.device, self._memory.dtype)
        self.weight_bytes += sum(terms.values.nbytes for terms in self._memory.low_ranks.values())
        self.unit_bytes = Pools(*(size * num_ranks for size in self._pools.unit_bytes))
        self.is_on_one_gpu = self.device.type == "cuda" and num_ranks == 1

    @torch.inference_mode()
    def allocate(self, pools: Pools, to_profile: bool = False) -> None:
        self._drop_kernels()
        self._pools.tensors.clear()
        self.fallbacks: list[str] = []
        self._memory.caches.clear()
        if on_gpu := self.device.type == "cuda":
            torch.cuda.empty_cache()  # else the old pool would stay with torch, in a piece too small for the new one
            torch.cuda.reset_peak_memory_stats(self.device)
        self._memory.caches |= self._pools.allocate(pools, self.device)
        if on_gpu and self._memory.caches:
            self.use_kernels()
            self._capture(only_largest=to_profile)

    def allocate_to_profile(self, pools: Pools) -> None:
        self.allocate(pools, to_profile=True)

    @torch.inference_mode()
    def use_kernels(self) -> None:
        """Until the next `allocate`, on all ranks or on none. On a CPU they need Triton's interpreter."""

        def prepare() -> None:
            from .cuda.fused import Fused

            self.fused = Fused(self._config, self._memory, self._layers, self._top, self.fallbacks)
            if self.device.type == "cuda":
                self.fused.warm_up()

        if not all_succeed(prepare, "fused kernels", self.fallbacks, self._memory.num_ranks):
            self.fused = None

    def close(self) -> None:
        self._drop_kernels()  # NCCL cannot end a group that a graph still uses

    def _capture(self, only_largest: bool) -> None:
        """The largest graphs have the working memory of all."""
        if not self.fused:
            return
        from .cuda.graphs import ROW_COUNTS, CudaRecorder, reason_for_eager

        if not (reason := reason_for_eager(self._config)):
            self.fused.capture(CudaRecorder(self.device), ROW_COUNTS[-1:] if only_largest else ROW_COUNTS)
        elif self._rank == 0:
            log.info("steps run without CUDA graphs, because of %s", reason)

    def _drop_kernels(self) -> None:
        if self.fused:
            queued_work(self.device)()
            self.fused = None
            gc.collect()

    def forward(self, batch: Batch, hidden: Array) -> Array:
        return download(self._compute(batch, hidden), widen=self._config.has_head or not self.is_on_one_gpu)

    def logits(self, batch: Batch, hidden: Array) -> Logits:
        """Only whoever reads them waits for the GPU. So a step with a part of a prompt may end before its writes do."""
        rows = self._compute(batch, hidden)
        if len(batch.logit_rows) < len(hidden):
            self._await_prompts = queued_work(self.device)
        return self.fused.on_device(rows) if self.fused and self.fused.on_device else HostLogits(download(rows))

    def final_states(self) -> Array:
        return download(self._final_states)

    def peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else None

    @torch.inference_mode()
    def copy_blocks(self, pool: str, moves: Sequence[tuple[int, int]]) -> None:
        sources, targets = upload(np.array(moves), self.device).unbind(1)
        for name, blocks in self._pools.tensors:
            if name == pool:
                blocks[:, :, targets] = blocks[:, :, sources]

    def export_units(self, stretches: Sequence[Stretch]) -> list[bytes]:
        self._await_prompts()
        return export_rows(self._pools, stretches, self.device)

    def import_units(self, stretches: Sequence[Stretch], contents: Sequence[bytes]) -> None:
        import_rows(self._pools, stretches, contents, self.device)

    @torch.inference_mode()
    def run(self, batch: Batch, hidden: Tensor) -> Tensor:
        self.images.keep_only(batch.held_images)
        if self.fused and not self.observer:
            ops, x = self.fused.run(batch, hidden)
        else:
            ops = TorchOps(self._memory, batch, self.observer)
            x = run_layers(ops, self._layers, hidden.to(self._memory.dtype))
        if not self._config.has_head:
            return x
        ops.enter(self._top)
        self._final_states = torch.empty(0, x.shape[1])
        if len(batch.state_rows):
            self._final_states = self._head.states(ops, x[upload(batch.state_rows, self.device)])
        ops.adapters = ops.adapters.select(batch.logit_rows)
        logits = self._head.logits(ops, x[upload(batch.logit_rows, self.device)])
        return gather_logits(logits, self._config.spec.vocab_size, self._memory.num_ranks)

    def _compute(self, batch: Batch, hidden: Array) -> Tensor:
        self.images.check(batch)
        return self.run(batch, upload(hidden, self.device))


def _prepare_device(device: torch.device, config: BackendConfig) -> None:
    torch.set_num_threads(max(config.num_threads // len(config.devices), 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:  # a long prompt's activations would leave the heap in holes; the widened rows of a weight stay below this
        host.return_large_buffers(5 * WIDENED_VALUES)
