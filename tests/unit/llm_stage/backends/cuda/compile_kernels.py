"""Compiles each kernel that layers of real sizes launch, for GPUs that need not be here.

It prints a line of JSON for each. With --all it also takes `FURTHER_LAYERS` and the A100.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from support.gpu import batch_of, intercepting
from vlmesh.layers.transformer import Layer
from vlmesh.llm_stage.backends.torch.cuda.kernels import gumbel, low_rank, products, routing
from vlmesh.llm_stage.backends.torch.cuda.ops import FusedOps
from vlmesh.llm_stage.backends.torch.cuda.tables import Room, TableMaker
from vlmesh.llm_stage.backends.torch.cuda.tasks import Gpu
from vlmesh.llm_stage.backends.torch.layers import key_of
from vlmesh.llm_stage.backends.torch.low_ranks import Term, Terms
from vlmesh.llm_stage.backends.torch.ops import Memory
from vlmesh.llm_stage.backends.torch.quantised.packed import Packed
from vlmesh.llm_stage.backends.torch.quantised.packing import Block, Packer
from vlmesh.models.layer_spec import Attention, DeltaNet, Dense, Experts, LayerSpec, NormSpec

GPUS = [(80, 99 << 10), (90, 227 << 10)]  # with shared memory; sm_86 and sm_89 run sm_80's code, and have the least
A100 = (80, 163 << 10)
NORM, PLUS_ONE = NormSpec("rms", 1e-6), NormSpec("rms", 1e-6, plus_one=True)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def tensors_of(layer):
    shapes = {layer.prefix + name.removesuffix(".weight"): shape for name, shape in layer.spec.shapes().items()}
    tensors = {f"{key_of(module)}.weight": empty(*shape) for module, shape in shapes.items()}
    for linear in layer.linears:
        tensors[f"{key_of(*linear.modules)}.weight"] = torch.cat([empty(*shapes[m]) for m in linear.modules], -2)
    return tensors


def run_layer(spec, gpu):
    mixer, layer = spec.mixer, Layer(spec, 0)
    if isinstance(mixer, DeltaNet):
        cache, rope = empty(2, mixer.state_values, dtype=torch.float32), range(64)
    else:
        cache, rope = empty(2, 64, mixer.num_kv_heads, mixer.head_dim), range(mixer.rope_columns.stop)
    states = dict.fromkeys(("states_in", "states_out", "num_lasting"), np.ones(1, np.int32))
    batch = batch_of([0], [1], [[0]], rope, window_block_ids=np.zeros(1, np.int32), **states)
    maker = TableMaker([mixer], 32, torch.bfloat16, gpu)
    for num_rows in (1, 512):
        packed, layout = maker.pack(batch, Room(num_rows, has_prompts=True))
        tables = maker.unpack(empty(len(packed), dtype=torch.int32), layout)
        ops = FusedOps(Memory(cache.device, torch.bfloat16, 1, 32, None, {0: cache}), batch, tables)
        ops.enter(tensors_of(layer))
        layer(ops, empty(num_rows, spec.hidden_size))


def sample(gpu):
    floats = empty(1, 3, dtype=torch.float32)
    gumbel.pick(empty(1, 151936), empty(1, 3, dtype=torch.int64), floats, floats)


def multiply(code, group_size, scale_type, has_zeros, dtype, gpu, num_experts=0):
    """With act-order, where it has zero points."""
    groups = np.arange(4096) // group_size
    scales, zeros = empty(1, groups[-1] + 1, dtype=scale_type), empty(1) if has_zeros else None
    block = Block(code, np.roll(groups, has_zeros), None, scales, zeros, empty(1) if code == "fp4" else None)
    weight = Packed((Packer([[block] * (num_experts or 1)], 6144, scales.device).matrix,))
    for num_rows in (1, 64, 512):
        x = empty(num_rows, 4096, dtype=dtype)
        if num_experts:
            picks = routing.route(x[:, :num_experts], Experts(num_experts, 8, 3072), None)
            products.multiply_by_experts(x, weight, picks, gathers=True)
        else:
            products.multiply(x, weight, None, None)


def adapt(dtype, gpu):
    """Queries, keys and values with an adapter of rank 64."""
    terms = [Term(0, 64, first, count) for first, count in ((0, 4096), (4096, 1024), (5120, 1024))]
    stacked = Terms(empty(1, dtype=dtype), [terms], empty(1, 3, 4, dtype=torch.int64), 64)
    result, x, tiles = empty(1, 6144, dtype=dtype), empty(1, 4096, dtype=dtype), empty(1, 17, dtype=torch.int32)
    low_rank.add_terms(result, x, stacked, tiles)


def gemma(hidden_size, norm, *heads, **more):
    mixer = Attention(*heads, qk_norm=norm, two_way_images=True, **more)
    return LayerSpec(hidden_size, norm, mixer, Dense(4 * hidden_size, "gelu_tanh"), norm_places="both")


def qwen(norm, mixer):
    return LayerSpec(4096, norm, mixer, Dense(12288))


LAYERS = {
    "Qwen3-VL-8B": qwen(NORM, Attention(32, 8, 128, qk_norm=NORM)),
    "Qwen3.5-9B recurrent": qwen(PLUS_ONE, DeltaNet(16, 32, 128, 128, 4, 1e-6)),
    "Gemma 4 31B full": gemma(5376, NORM, 32, 4, 512, rope=range(256, 768), value_norm=True, values_are_keys=True),
    "Qwen3-30B-A3B": LayerSpec(2048, NORM, Attention(32, 8, 128, qk_norm=NORM), Experts(128, 8, 768)),
}
FURTHER_LAYERS = {
    "no head norms, no rope": qwen(NORM, Attention(32, 8, 128, rope=range(0))),
    "Qwen3.5-9B full": qwen(PLUS_ONE, Attention(16, 4, 256, qk_norm=PLUS_ONE, rope=range(64), output_gate=True)),
    "Gemma 3 4B sliding": gemma(2560, PLUS_ONE, 8, 4, 256, window=1024),
    "Gemma 3 27B sliding": gemma(5376, PLUS_ONE, 32, 16, 128, window=1024),
    "Gemma 4 E2B shared": gemma(1536, NORM, 8, 1, 256, window=512, kv_from=0),
}
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
PRODUCTS = {
    "LoRA": functools.partial(adapt, BF16),
    "AWQ": functools.partial(multiply, "int4", 128, torch.float16, True, BF16),
    "FP8 experts": functools.partial(multiply, "fp8", 128, torch.float32, False, BF16, num_experts=128),
}
FURTHER_PRODUCTS = {
    "LoRA in float32": functools.partial(adapt, torch.float32),
    "NVFP4": functools.partial(multiply, "fp4", 16, FP8, False, BF16),
    "int8": functools.partial(multiply, "int8", 4096, BF16, False, BF16),
    "int8 with zero points": functools.partial(multiply, "int8", 32, BF16, True, BF16),
    "int4 in float16": functools.partial(multiply, "int4", 32, torch.float16, False, torch.float16),
    "int4 in float32": functools.partial(multiply, "int4", 64, BF16, True, torch.float32),
    "experts with act-order": functools.partial(multiply, "int4", 128, BF16, True, BF16, num_experts=128),
}


def compile_for(architecture, shared_bytes, launch):
    signature, constants, aligned = {}, {}, {}
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    for index, parameter in enumerate(launch.kernel.params):
        if (value := given.pop(parameter.name)) is None or parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
            if isinstance(value, torch.Tensor):
                aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(launch.kernel, signature, constants, aligned)
    made = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=given)
    with tempfile.NamedTemporaryFile() as file:
        file.write(made.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "spare_shared_bytes": shared_bytes - made.metadata.shared,
        "registers": registers,
        "spilled_bytes": spilled,
        "wgmma": "wgmma" in made.asm["ptx"],
    }


def main(layers, others, gpus):
    cases = {name: functools.partial(run_layer, spec) for name, spec in layers.items()} | others | {"sampling": sample}
    for architecture, shared_bytes in gpus:
        done = set()
        for case, run in cases.items():
            launched = []
            with intercepting(launched.append):
                run(Gpu(132, shared_bytes))
            for launch in launched:
                if launch.variant not in done:
                    done.add(launch.variant)
                    made = compile_for(architecture, shared_bytes, launch)
                    print(json.dumps({"sm": architecture, "case": case, "kernel": launch.name} | made), flush=True)


if __name__ == "__main__":
    if "--all" in sys.argv:
        main(LAYERS | FURTHER_LAYERS, PRODUCTS | FURTHER_PRODUCTS, [*GPUS, A100])
    else:
        main(LAYERS, PRODUCTS, GPUS)
