"""A rank's layers, of which some may live in host memory and visit the device for each step."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....layers.transformer import Layer
from ....models.spec import FINAL_NORM, FINAL_NORM_BIAS, HEAD
from ....planning.footprint import OFFLOAD_SLOTS
from ...weights import StageWeights
from .quantised.loading import MatrixLoader
from .quantised.packed import Weight, mapped, tensors_of

_ALIGNMENT = 256  # in bytes; matrix products are slower on addresses that are not aligned

Tensors = dict[str, Weight]
"""One layer's, by `key_of` their modules and then .weight or .bias. Only a `Linear`'s weight may be packed."""


@functools.cache
def key_of(*modules: str) -> str:
    """The same in every layer."""
    return "+".join(module.rpartition(".")[2] for module in modules)


def load_layer(load: MatrixLoader, rank: int, layer: Layer) -> Tensors:
    """Modules that are multiplied together are joined."""
    joined = {module: linear.modules for linear in layer.linears for module in linear.modules}
    summed = {module for linear in layer.linears if linear.sums_ranks for module in linear.modules}
    tensors: Tensors = {}
    for name in layer.spec.shapes():
        module, _, kind = (layer.prefix + name).rpartition(".")
        modules = joined.get(module, (module,))
        is_left_out = rank and kind == "bias" and module in summed  # of ranks that add their results, one has the bias
        if (key := f"{key_of(*modules)}.{kind}") not in tensors and not is_left_out:
            names = [f"{member}.{kind}" for member in modules]
            tensors[key] = load(names) if kind == "weight" and module in joined else load.plain(names)
    return tensors


def load_head(load: MatrixLoader, weights: StageWeights, device: torch.device) -> Tensors:
    """With the final norm."""
    norm: Tensors = {name: load.plain([name]) for name in (FINAL_NORM, FINAL_NORM_BIAS) if name in weights}
    return _changed(norm | {HEAD: load([HEAD])}, lambda tensor: tensor.to(device))


def count_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in _each(tensors))


def _each(tensors: Tensors) -> Iterator[Tensor]:
    return itertools.chain.from_iterable(map(tensors_of, tensors.values()))


def _changed(tensors: Tensors, change: Callable[[Tensor], Tensor]) -> Tensors:
    return {name: mapped(weight, change) for name, weight in tensors.items()}


def _lay_out(layers: list[Tensors], device: torch.device) -> list[Tensors]:
    """Where each of them lies in its slot."""

    def room(tensor: Tensor) -> int:
        return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT

    def visit(layer: Tensors, slot: Tensor) -> Tensors:
        starts = itertools.accumulate(map(room, _each(layer)), initial=0)
        return _changed(layer, lambda tensor: slot[next(starts) :][: tensor.nbytes].view(tensor.dtype).view_as(tensor))

    size = max(sum(map(room, _each(layer))) for layer in layers)
    slots = torch.empty(OFFLOAD_SLOTS, size, dtype=torch.uint8, device=device)
    return [visit(layer, slots[turn % OFFLOAD_SLOTS]) for turn, layer in enumerate(layers)]


class Layers:
    """Offloaded layers take turns in two slots on the device. A second stream fills one while the other is used.

    They are spread evenly, so that the copies also overlap the resident layers between them.
    """

    def __init__(
        self, load: Callable[[Layer], Tensors], layers: Sequence[Layer], device: torch.device, num_offloaded: int
    ) -> None:
        self._described, count = layers, len(layers)
        self._offloaded = [(turn + 1) * count // num_offloaded - 1 for turn in range(num_offloaded)]
        self._layers: list[Tensors] = []
        for index, layer in enumerate(map(load, layers)):
            if index not in self._offloaded:
                layer = _changed(layer, lambda tensor: tensor.to(device))
            elif device.type == "cuda":  # only pinned memory is copied in the background
                layer = _changed(layer, lambda tensor: tensor.cpu().pin_memory())
            self._layers.append(layer)
        self.num_bytes = sum(map(count_bytes, self._layers))
        if self._offloaded:
            self._runtime: Any = torch.get_device_module(device)
            self._copy_stream = self._runtime.Stream()
            self._filled = [self._runtime.Event() for _ in range(OFFLOAD_SLOTS)]
            self._visits = _lay_out([self._layers[index] for index in self._offloaded], device)

    def __iter__(self) -> Iterator[tuple[Layer, Tensors]]:
        """Each layer with its tensors on the device, valid until the next one is asked for."""
        return zip(self._described, self._on_device(), strict=True)

    def _on_device(self) -> Iterator[Tensors]:
        for turn in range(OFFLOAD_SLOTS):
            self._start_copy(turn)
        turn = 0
        for index, layer in enumerate(self._layers):
            if index not in self._offloaded:
                yield layer
                continue
            self._runtime.current_stream().wait_event(self._filled[turn % OFFLOAD_SLOTS])
            yield self._visits[turn]
            self._start_copy(turn + OFFLOAD_SLOTS)
            turn += 1

    def _start_copy(self, turn: int) -> None:
        if turn < len(self._offloaded):
            self._copy_stream.wait_stream(self._runtime.current_stream())  # the slot's last user is queued there
            with self._runtime.stream(self._copy_stream):
                layer = self._layers[self._offloaded[turn]]
                for place, tensor in zip(_each(self._visits[turn]), _each(layer), strict=True):
                    place.copy_(tensor, non_blocking=True)
                self._filled[turn % OFFLOAD_SLOTS].record(self._copy_stream)
