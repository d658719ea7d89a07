"""--kv-cache-dtype, from the flag to the back end's pool."""

import functools

import pytest

from support.stages import BLOCK, Stages, largest_error
from vlmesh import kernels
from vlmesh.common.errors import VlmeshError
from vlmesh.kernels.library import Kernels
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.precision import WIDTHS, Wanted
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.planning.footprint import Footprint
from vlmesh.v1.membership_pb2 import Workload

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

TOKENS = list(range(10, 110))
# For logits of up to 5. bfloat16 has three bits fewer than float16, and int8 about two and a half fewer again.
LIMITS = {"float16": 0.012, "bfloat16": 0.1, "int8": 0.55}


def setup_for(folder, **flags):
    return set_up(StageSettings(model=str(folder), **flags), (), open_model(str(folder))[1])


@functools.cache
def run(folder, backend, kv_cache):
    """The logits, and the size of a block."""
    dtype = "float32" if BACKENDS[backend].exact else "auto"
    stages = Stages(folder, [backend], [open_model(str(folder))[1].decoder.num_layers], dtype, kv_cache=kv_cache)
    return stages.logits([TOKENS], 11)[0], stages.runners[0].backend.unit_bytes.blocks


@pytest.mark.parametrize(("backend", "kv_cache"), [(name, kv) for name in BACKENDS for kv in BACKENDS[name].kv_types])
def test_each_type_is_used_and_takes_the_memory_that_was_planned(tiny_text, backend, kv_cache):
    logits, block_bytes = run(tiny_text, backend, kv_cache)
    spec = open_model(str(tiny_text))[1].decoder
    capacity = setup_for(tiny_text, backend=backend, kv_cache_dtype=kv_cache).capacity
    assert capacity.bytes_per_kv_value == WIDTHS[kv_cache]
    planned = Footprint.of_layers(spec, capacity, Workload(), range(spec.num_layers))
    assert block_bytes == planned.unit_bytes.blocks
    error = largest_error(logits, run(tiny_text, backend, "auto")[0])
    assert error == 0 if kv_cache == BACKENDS[backend].kv_types[0] else 0 < error < LIMITS[kv_cache]


@pytest.mark.parametrize("bits", [16, 8])
def test_the_planned_size_of_a_page_is_that_of_the_kernels_for_every_head(bits):
    library, precision = Kernels(1).library, BACKENDS["native"].precision(Wanted(kv_cache=f"int{bits}"))
    for dim in range(2, 258, 2):
        assert library.kv_page_bytes(dim, bits) == BLOCK * (2 * dim * bits // 8 + precision.extra_kv_bytes(dim))


@pytest.mark.parametrize(("kv_cache", "backend"), [("int8", "native"), ("float32", "openvino"), ("bfloat16", "torch")])
def test_the_type_chooses_a_back_end_that_has_it(tiny_text, kv_cache, backend):
    setup = setup_for(tiny_text, kv_cache_dtype=kv_cache)
    assert (setup.backend, setup.precision.kv_cache) == (backend, kv_cache)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"kv_cache_dtype": "int8", "backend": "torch"}, "int8 needs the native back end, not torch"),
        ({"kv_cache_dtype": "float16", "backend": "native"}, "needs the openvino or the torch back end, not native"),
        ({"kv_cache_dtype": "int8", "dtype": "float32"}, "int8 needs the native back end, so no --dtype float32"),
        ({"kv_cache_dtype": "int8", "device": "cuda"}, "int8 needs the native back end, so no --device cuda"),
        ({"kv_cache_dtype": "fp8"}, "'int16' or 'int8'"),
    ],
    ids=str,
)
def test_a_type_that_cannot_be_had_is_refused(tiny_text, flags, reason):
    with pytest.raises((ValueError, VlmeshError), match=reason):
        setup_for(tiny_text, **flags)
