"""Tests of the Triton kernels run on a GPU where there is one, and else in Triton's interpreter."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from vlmesh.common.devices import visible_gpus
from vlmesh.llm_stage.backends.base import Batch

DEVICE = "cuda:0" if visible_gpus() else "cpu"
ANYWHERE = [pytest.mark.cuda] if visible_gpus() else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DTYPES = ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.cuda)]  # the interpreter has no bfloat16
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def _speed_up_interpreter():
    """It tests for overflows that it never reports, and sets its language up anew for each call within a kernel."""
    builder, function, ready = interpreter.interpreter_builder, interpreter.InterpretedFunction, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    run, call = function.run, function.__call__

    def call_again(self, *given, **options):
        is_ready = self.fn.__module__ in ready
        ready.add(self.fn.__module__)
        return self.rewrite()(*given, **options) if is_ready else call(self, *given, **options)

    function.__call__ = call_again
    function.run = lambda *given, **options: ready.clear() or run(*given, **options)


if triton.knobs.runtime.interpret:
    _speed_up_interpreter()


def batch_of(past, rows, tables, rope=range(2), **more):
    """The columns before `rope` are another layer's."""
    angles = np.random.default_rng(0).uniform(0, 7, (sum(rows), rope.stop)).astype(np.float32)
    angles[:, rope.start : rope.stop] = np.tile(angles[:, rope.start : rope.start + len(rope) // 2], 2)
    fields = (past, np.cumsum([0, *rows]), np.concatenate(tables), np.cumsum([0, *map(len, tables)]), [])
    return Batch(np.cos(angles), np.sin(angles), *(np.array(field, np.int32) for field in fields), **more)


class Launch(NamedTuple):
    kernel: Callable
    arguments: tuple
    options: dict
    run: Callable

    @property
    def name(self):
        return f"{self.kernel.fn.__module__.rpartition('.')[2]}.{self.kernel.fn.__name__}"

    @property
    def variant(self):
        """What Triton compiles a kernel anew for."""
        hints, unspecialised = self.kernel.fn.__annotations__, ()
        for keeper in (vars(self.kernel), getattr(self.kernel, "kwargs", {})):
            unspecialised = keeper.get("do_not_specialize") or unspecialised

        def part(name, value):
            if isinstance(value, torch.Tensor):
                return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
            if value is None or "constexpr" in str(hints.get(name)) or name not in self.kernel.arg_names:
                return value
            return isinstance(value, int) and name not in unspecialised and (value == 1, value % 16 == 0)

        given = dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.options
        return self.name, *(part(name, value) for name, value in given.items())


def intercepting(take):
    """Gives it each `Launch`, which does not run by itself."""
    launcher = KernelInterface.__getitem__

    def intercept(kernel, grid):
        return lambda *given, **options: take(
            Launch(kernel, given, options, functools.partial(launcher(kernel, grid), *given, **options))
        )

    return mock.patch.object(KernelInterface, "__getitem__", intercept)


def launches(*names):
    """Marks the test that compares these kernels with torch. Every kernel needs one."""

    def mark(test):
        @functools.wraps(test)
        def checked(*arguments, **options):
            seen = set()
            with intercepting(lambda launch: (seen.add(launch.name), launch.run())):
                test(*arguments, **options)
            assert seen >= set(names)

        return checked

    return mark


class Tape(TorchDispatchMode):
    """A CUDA graph for the CPU. Calling it repeats operators, kernels and sums on the same tensors, and no Python."""

    def __init__(self, work, rehearsal):
        super().__init__()
        self._steps = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepting(lambda launch: self._steps.append(launch.run)))
            stack.enter_context(mock.patch.object(torch.distributed, "all_reduce", self._sum_later))
            stack.enter_context(self)
            work()

    def __call__(self):
        for step in self._steps:
            step()

    def _sum_later(self, tensor):
        self._steps.append(lambda: torch.distributed.all_reduce(tensor))

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        if name in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "bincount", "lift_fresh"):
            raise RuntimeError(f"{name} is not permitted when a stream is capturing")
        compute = functools.partial(operator, *arguments, **options or {})
        result = compute()
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if "empty" in name:
            self._steps.append(lambda: result.fill_(torch.nan if result.is_floating_point() else -1))
            result.zero_()  # no kernel runs now, and an operator may take this for indexes
        elif tensors:
            self._steps.append(
                lambda: [a.copy_(b) for a, b in zip(tensors, tree_leaves(compute()), strict=True) if not a.is_set_to(b)]
            )
        return result
