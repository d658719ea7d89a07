"""Reads the matrices of modules that are multiplied together: packed if they are stored so or are to be rounded."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from .....layers.in_torch import to_tensor
from ....precision import Quantization
from ....rounding.importance import Importance
from ....weights import StageWeights
from .packed import Matrix, Packed, PackedMatrix, Weight
from .packing import Block, Packer
from .product import block_height
from .rounding import rounded

_MAX_READERS = 8


class _Module(NamedTuple):
    name: str
    samples: Sequence[Block] = ()
    """A row of each expert. Empty if it is not quantised."""

    rounding: Quantization | None = None
    """None if it is held as it is stored."""

    def is_like(self, other: "_Module") -> bool:
        return len(self.samples) == len(other.samples) and all(map(Block.is_like, self.samples, other.samples))


class MatrixLoader:
    def __init__(
        self,
        weights: StageWeights,
        dtype: torch.dtype,
        rounding_of: Callable[[str], Quantization | None],
        device: torch.device,
    ) -> None:
        """`rounding_of` is asked about the modules that are not stored quantised. What it leaves gets `dtype`."""
        self._weights, self._dtype, self._rounding_of, self._device = weights, dtype, rounding_of, device
        self._importance = Importance(weights)

    def __call__(self, names: Sequence[str]) -> Weight:
        """What it packs is on the device, and the rest on the host."""
        runs: list[list[_Module]] = []
        for module in map(self._module, names):
            if not (runs and module.is_like(runs[-1][0])):
                runs.append([])
            runs[-1].append(module)
        parts: list[Matrix] = [
            self._packed(run) if run[0].samples else self.plain([m.name for m in run]) for run in runs
        ]
        return parts[0] if len(parts) == 1 and isinstance(parts[0], torch.Tensor) else Packed(tuple(parts))

    def plain(self, names: Sequence[str]) -> torch.Tensor:
        """Any tensors, on the host."""
        return to_tensor(self._weights.read(*names)).to(self._dtype)

    def _module(self, name: str) -> _Module:
        *stack, _, width = self._weights.shape(name)
        count = stack[0] if stack else 1
        if self._weights.is_quantised(name):
            samples = [Block.of(sample) for sample in self._weights.samples(name)]
            return _Module(name, samples * (count // len(samples)))
        if code := self._rounding_of(name.removesuffix(".weight")):
            return _Module(name, [rounded(torch.zeros(1, width), code)] * count, code)
        return _Module(name)

    def _read(
        self, module: _Module, rows: range, expert: int | None, input_scales: torch.Tensor | None = None
    ) -> Block:
        weights, name = self._weights, module.name
        if not module.rounding:
            return Block.of(weights.read_quantised(name, rows, expert))
        block = to_tensor(weights.read_rows(name, rows) if expert is None else weights.read_expert(name, expert))
        if module.rounding == "int8":
            return rounded(block.to(self._device), "int8")
        importance = torch.from_numpy(self._importance.of_inputs(name.removesuffix(".weight"), expert))
        scales = 1 if input_scales is None else input_scales.float()
        return rounded(block.to(self._device).float() / scales, "int4", importance.to(self._device) * scales**2)

    def _input_scales(self, modules: list[_Module]) -> torch.Tensor | None:
        """None is above 1, so that no input overflows."""
        if any(module.rounding != "int4" for module in modules):
            return None
        scales = self._importance.column_scales([module.name.removesuffix(".weight") for module in modules])
        return torch.from_numpy(scales.min() / scales).to(self._device, self._dtype)

    def _packed(self, modules: list[_Module]) -> PackedMatrix:
        """An expert's matrix is read whole. A GPU is fed by several readers, since the host unpacks what is stored."""
        shapes = [self._weights.shape(module.name) for module in modules]
        *firsts, num_rows = itertools.accumulate((shape[-2] for shape in shapes), initial=0)
        packer, blocks = Packer([module.samples for module in modules], num_rows, self._device), []
        is_stack = len(shapes[0]) == 3
        input_scales = None if is_stack else self._input_scales(modules)
        for module, first, (*_, height, width) in zip(modules, firsts, shapes, strict=True):
            step = height if is_stack else block_height(width, self._device)
            for expert, start in itertools.product(range(len(module.samples)), range(0, height, step)):
                blocks.append((module, first, range(start, min(start + step, height)), expert))

        def put(module: _Module, first: int, rows: range, expert: int) -> None:
            packer.put(self._read(module, rows, expert if is_stack else None, input_scales), first + rows.start, expert)

        if self._device.type == "cpu":
            list(itertools.starmap(put, blocks))
        else:
            num_readers = min(torch.get_num_threads(), _MAX_READERS)
            with ThreadPoolExecutor(num_readers, initializer=torch.cuda.set_device, initargs=(self._device,)) as pool:
                list(pool.map(put, *zip(*blocks, strict=True)))
        return dataclasses.replace(packer.matrix, input_scales=input_scales)
