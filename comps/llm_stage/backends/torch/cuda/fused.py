"""Runs a rank's steps through our kernels and graphs, once they have shown on trial steps that they work here.

The trials also compile and capture all that serving needs. What fails them is left out, and named in `fallbacks`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .....layers.branches import AttentionBranch
from ....sampling.logits import Logits
from ...base import BackendConfig, Batch
from ..collectives import all_succeed
from ..fallbacks import falling_back
from ..layers import Layers, Tensors
from ..ops import Memory, TorchOps, run_layers
from .graphs import ROW_COUNTS, Graphs, Recorder
from .logits import DeviceLogits, check_sampling
from .matrix_trials import MatrixTrials
from .ops import FusedOps
from .tables import TableMaker, Tables
from .tasks import Gpu
from .trials import Trials, chunk_lengths

_INTERPRETED_GPU = Gpu(8, 100 << 10)


class Fused:
    """It holds the addresses of the pools, whose first units its trials overwrite."""

    def __init__(
        self, config: BackendConfig, memory: Memory, layers: Layers, top: Tensors, fallbacks: list[str]
    ) -> None:
        """Raises if the kernels cannot be used. It needs no other rank."""
        self._memory, self._layers, self._fallbacks = memory, layers, fallbacks
        self._alone = dataclasses.replace(memory, num_ranks=1)
        specs = config.spec.for_rank(memory.num_ranks).layers
        widest = torch.promote_types(memory.dtype, getattr(torch, config.precision.kv_cache))
        mixers = [specs[number].mixer for number in config.layers]
        self._maker = TableMaker(mixers, config.block_size, widest, _gpu(memory.device), len(config.adapters))
        self._trials = Trials(config, self._alone, self._maker)
        self.graphs: Graphs | None = None
        self.on_device: Callable[[Tensor], Logits] | None = None
        self._check_kernels()
        self._check_matrices(top)
        if config.has_head:
            with falling_back("sampling on the device", fallbacks):
                check_sampling(memory.dtype, config.spec.vocab_size, memory.device)
                self.on_device = DeviceLogits

    def warm_up(self, row_counts: Sequence[int] = ROW_COUNTS) -> None:
        """Compiles what any layer launches in a step of any size. It needs no other rank."""
        trials = [self._trials.step(lengths) for lengths in chunk_lengths(row_counts)]
        steps = [(FusedOps.for_step(self._alone, batch, self._maker), x) for batch, x in trials]
        for layer, tensors in self._layers:  # once, since they may be offloaded
            for ops, x in steps:
                run_layers(ops, [(layer, tensors)], x.clone())
            if layer.sees_images and isinstance(mixer := layer.mixer, AttentionBranch) and mixer.heads.query_norm:
                ops.norm(x.new_zeros(1, mixer.heads.spec.head_dim), mixer.heads.query_norm)  # no other layer has it

    def capture(self, record: Recorder, row_counts: Sequence[int] = ROW_COUNTS) -> None:
        """All ranks together, which keep all graphs or none. The largest first, so that the others fit its memory."""
        self.graphs, graphs = None, Graphs(self._maker, *self._trials.step([1]))
        if all(self._capture(graphs, record, lengths) for lengths in chunk_lengths(reversed(row_counts))):
            self.graphs = graphs

    def run(self, batch: Batch, hidden: Tensor) -> tuple[TorchOps, Tensor]:
        """The layers' result, and operations for the head."""
        if self.graphs and (x := self.graphs.run(batch, hidden)) is not None:
            return FusedOps(self._memory, batch), x
        ops = FusedOps.for_step(self._memory, batch, self._maker)
        return ops, run_layers(ops, self._layers, hidden.to(self._memory.dtype, copy=True))

    def _check_kernels(self) -> None:
        """On the first layer of each kind. One with other adapted products is of another kind."""
        checked = set()
        for layer, tensors in self._layers:
            adapted = (linear.modules in self._memory.low_ranks for linear in layer.linears)
            if (kind := (layer.spec, *map(type, tensors.values()), *adapted)) not in checked and not layer.sees_images:
                checked.add(kind)
                self._trials.check_layer(layer, tensors)

    def _check_matrices(self, top: Tensors) -> None:
        """This also compiles the head's kernels."""
        trials = MatrixTrials(self._alone, self._trials.step([1]).batch)
        for layer, tensors in itertools.chain(self._layers, [(None, top)]):
            for ours, expected in trials.run(layer, tensors):
                self._trials.compare(ours, expected)

    def _capture(self, graphs: Graphs, record: Recorder, lengths: list[int]) -> bool:
        """A rank may give up only where no collective runs. Halfway through a step it would be out of step for good."""
        batch, x = self._trials.step(lengths)

        def run(memory: Memory, tables: Tables, side: Tensor, rows: Tensor) -> Tensor:
            return run_layers(FusedOps(memory, batch, tables, side), self._layers, rows)

        if self._memory.num_ranks > 1:
            self.run(batch, x)  # NCCL connects the ranks when it first meets a size
        runs = (functools.partial(run, memory) for memory in (self._memory, self._alone))
        if not self._together(lambda: graphs.capture(record, batch, x, *runs)):
            return False
        # On another step, which shows what the graph has kept of the first. The eager one comes second, since NCCL's
        # time limit does not watch a graph, but does watch what waits behind it.
        other = self._trials.step(lengths, seed=1)
        replayed, (_, eager) = graphs.run(*other), self.run(*other)
        assert replayed is not None
        return self._together(lambda: self._trials.compare(replayed, eager))

    def _together(self, work: Callable[[], None]) -> bool:
        return all_succeed(work, "CUDA graphs", self._fallbacks, self._memory.num_ranks)


def _gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETED_GPU
    card = torch.cuda.get_device_properties(device)
    return Gpu(card.multi_processor_count, card.shared_memory_per_block_optin)
