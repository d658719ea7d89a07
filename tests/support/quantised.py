"""Quantised copies of any checkpoint, in each format. It rounds to the nearest code, in numpy alone."""

import json
import re
import shutil
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from vlmesh.models.tensors.quantised_matrix import LEVELS, QuantisedMatrix

FP8 = ml_dtypes.float8_e4m3fn
DECODER_MATRICES = r"(?!.*(vis|audio|router|\.gate$|expert_gate$)).*\.(layers|h)\.\d+\."
_CT = "compressed-tensors"


@dataclass(frozen=True)
class Format:
    method: str
    code: str
    block: tuple[int, int]
    """The outputs and inputs that share a scale; 0 for all."""

    symmetric: bool = True
    act_order: bool = False
    scale_type: type = ml_dtypes.bfloat16
    packs: bool = True
    """Whether 8-bit integers lie four to a word."""

    @property
    def bits(self):
        return int(self.code[-1])

    def with_group(self, size):
        """Also of a square block. NVFP4 has but one size."""
        height, width = self.block
        return replace(self, block=(size if height > 1 else 1, size)) if width and self.code != "fp4" else self


FORMATS = {
    "awq": Format("awq", "int4", (1, 128), False, scale_type=np.float16),
    "gptq": Format("gptq", "int4", (1, 128), scale_type=np.float16),
    "gptq-act-order": Format("gptq", "int4", (1, 128), False, True, np.float16),
    "gptq-v2": Format("gptq_v2", "int4", (1, 128), False, scale_type=np.float16),
    "gptq-rows": Format("gptq", "int4", (1, 0), False, scale_type=np.float16),
    "gptq-int8": Format("gptq", "int8", (1, 128), False, scale_type=np.float16),
    "w4a16": Format(_CT, "int4", (1, 128)),
    "w4a16-asym": Format(_CT, "int4", (1, 128), False),
    "w4a16-act-order": Format(_CT, "int4", (1, 128), act_order=True),
    "w8a16": Format(_CT, "int8", (1, 128), False),
    "w8a8": Format(_CT, "int8", (1, 0), packs=False),
    "w8a8-asym": Format(_CT, "int8", (0, 0), False, packs=False),
    "fp8-rows": Format(_CT, "fp8", (1, 0)),
    "fp8-compressed-block": Format(_CT, "fp8", (128, 128)),
    "nvfp4": Format(_CT, "fp4", (1, 16), scale_type=FP8),
    "fp8-block": Format("fp8", "fp8", (128, 128), scale_type=np.float32),
    "fp8-tensor": Format("fp8", "fp8", (0, 0), scale_type=np.float32),
    "modelopt-fp8": Format("modelopt", "fp8", (0, 0), scale_type=np.float32),
    "modelopt-nvfp4": Format("modelopt", "fp4", (1, 16), scale_type=FP8),
}


def quantised_copy(
    source, target, kind, group_size=128, *, exact=None, modules=DECODER_MATRICES, pack=None, stacks_experts=False
):
    """Writes `target` in one of FORMATS, shard for shard, and returns it. A last group may be short.

    `exact` is a second folder to write: an ordinary checkpoint with the same weights, dequantised to float32.
    `modules` matches the names of those to quantise. `pack(weights, form)` may take the place of `packed`.
    """
    form = (FORMATS[kind] if isinstance(kind, str) else kind).with_group(group_size)
    config = json.loads((source / "config.json").read_text())
    hidden_size = (config.get("text_config") or config.get("llm_config") or config).get("hidden_size")
    for folder in filter(None, (target, exact)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weight_map, ignored = {}, {"lm_head"} if not re.match(modules, "lm_head") else set()
    for shard in sorted(source.glob("*.safetensors")):
        plain, stored = load_file(shard), {}
        stacks = {name: t.shape for name, t in plain.items() if t.ndim == 3 and ".experts." in name}
        flipped = any(shape[1 if name.endswith("down_proj") else 2] != hidden_size for name, shape in stacks.items())
        for name, tensor in plain.items():
            module, is_matrix = name.removesuffix(".weight"), tensor.ndim == 2 and name.endswith(".weight")
            if name in stacks and re.match(modules, name):
                tensors, weights = _experts(name, tensor, flipped, form, pack or packed, stacks_experts)
            elif is_matrix and re.match(modules, module) and not (tensor.shape[0] % 8 or tensor.shape[1] % 16):
                parts, weights = (pack or packed)(tensor.astype(np.float32), form)
                tensors = {f"{module}.{part}": value for part, value in parts.items()}
            else:
                stored[name] = tensor
                ignored |= {module} if is_matrix else set()
                continue
            stored |= {name: np.array(value, order="C") for name, value in tensors.items()}
            plain[name] = np.ascontiguousarray(weights()) if exact else None
        save_file(stored, target / shard.name, {"format": "pt"})
        weight_map |= dict.fromkeys(stored, shard.name)
        if exact:
            save_file(plain, exact / shard.name, {"format": "pt"})
    if (index := target / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"weight_map": weight_map}))
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings(form, sorted(ignored))}))
    return target


def settings(form, ignored):
    (height, width), is_float = form.block, form.code.startswith("fp")
    if form.method == "awq":
        own = {"bits": 4, "group_size": width, "zero_point": True, "version": "gemm", "modules_to_not_convert": ignored}
    elif form.method.startswith("gptq"):
        own = {"bits": form.bits, "group_size": width or -1, "sym": form.symmetric, "desc_act": form.act_order}
        own |= {"quant_method": "gptq", "checkpoint_format": form.method, "lm_head": "lm_head" not in ignored}
    elif form.method == "fp8":
        own = {"weight_block_size": form.block if width else None, "modules_to_not_convert": ignored}
    elif form.method == "modelopt":
        own = {"quant_algo": "FP8" if form.bits == 8 else "NVFP4", "ignore": ignored}
    else:
        weights = {"num_bits": form.bits, "type": "float" if is_float else "int", "symmetric": form.symmetric}
        if height > 1:
            weights |= {"strategy": "block", "block_structure": list(form.block)}
        elif width:
            weights |= {"strategy": "tensor_group" if form.code == "fp4" else "group", "group_size": width}
        else:
            weights |= {"strategy": "channel" if height else "tensor"}
        weights |= {"actorder": "group"} if form.act_order else {}
        name = {"fp4": "nvfp4-pack", "fp8": "float"}.get(form.code, "pack" if form.packs else "int")
        own = {"format": f"{name}-quantized", "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
        own |= {"ignore": ignored, "quantization_status": "compressed"}
    return {"quant_method": form.method} | own


def rounded(weights, form):
    """Each row has its scales, also where a block of rows shares them. With act-order the groups are shuffled."""
    height, width = weights.shape
    down, across = form.block[0] or height, form.block[1] or width
    order = np.random.default_rng([height, width, int(abs(weights[0, 0]) * 1e6)]).permutation(width)
    groups = ((np.argsort(order) if form.act_order else np.arange(width)) // across).astype(np.int32)

    def extreme(of):
        values = of.reduceat(weights.take(order, 1) if form.act_order else weights, np.arange(0, width, across), 1)
        return of(values if down == 1 else of.reduceat(values, np.arange(0, height, down)).repeat(down, 0)[:height], 0)

    low, high, top = extreme(np.minimum), extreme(np.maximum), 2**form.bits - 1
    reach = {"fp4": 6, "fp8": 448}.get(form.code, top / 2)
    exact = np.maximum(np.maximum(high, -low) / reach if form.symmetric else (high - low) / top, 1e-6)
    factor = np.float32(exact.max() / 448 if form.code == "fp4" else 1)
    scales = np.maximum(exact / factor, 2**-9 * (form.code == "fp4")).astype(form.scale_type)
    steps = scales.astype(np.float32) * factor
    values, zeros = weights / steps.take(groups, 1), None
    if form.code.startswith("fp"):
        codes = values.clip(-reach, reach).astype(FP8 if form.bits == 8 else ml_dtypes.float4_e2m1fn).view(np.uint8)
    else:
        zeros = None if form.symmetric else np.rint(-low / steps).clip(0, top).astype(np.uint8)
        values += np.float32((top + 1) // 2 + 0.5) if zeros is None else (zeros + np.float32(0.5)).take(groups, 1)
        codes = values.clip(0, top, out=values).astype(np.uint8)
    factors = np.full(height, factor) if form.code == "fp4" else None
    return QuantisedMatrix(form.code, codes, groups, scales, zeros, factors)


def packed(weights, form):
    """A module's tensors, and a function that gives the weights that they stand for."""
    matrix = rounded(weights, form)
    middle = 1 << (form.bits - 1)
    zeros = np.full(matrix.scales.shape, middle, np.uint8) if matrix.zeros is None else matrix.zeros

    def dequantised():
        steps = matrix.scales.astype(np.float32) * (1 if matrix.factors is None else matrix.factors[0])
        offsets = 0 if form.code.startswith("fp") else zeros[:, matrix.groups]
        return (LEVELS[form.code][matrix.codes] - offsets) * steps[:, matrix.groups]

    return tensors_of(matrix, zeros, form), dequantised


def tensors_of(matrix, zeros, form):
    codes, bits, scales = matrix.codes, form.bits, matrix.scales
    if form.method == "awq":
        qweight, qzeros = (_words(t.reshape(-1, 8, t.shape[1])[:, [0, 2, 4, 6, 1, 3, 5, 7]], 4) for t in (codes, zeros))
        return {"qweight": qweight.T, "qzeros": qzeros.T, "scales": scales.T}
    if form.method.startswith("gptq"):
        qzeros = _down(zeros, bits) - (form.method == "gptq") * (0xFFFFFFFF // (2**bits - 1))
        qweight = _across(codes, bits).view(np.int32)
        return {"qweight": qweight.T, "qzeros": qzeros.T, "scales": scales.T, "g_idx": matrix.groups}
    blocks = slice(None, None, form.block[0] or len(codes))
    scales = scales[blocks] if any(form.block) else scales[0, 0].reshape([1] * (form.method == _CT))
    if form.code == "fp8":
        name = "weight_scale_inv" if form.method == "fp8" and form.block[1] else "weight_scale"
        return {"weight": codes.view(FP8), name: scales} | ({} if any(form.block) else {"input_scale": scales})
    if form.code == "fp4" and form.method == "modelopt":
        return {"weight": _across(codes, 4), "weight_scale": scales, "weight_scale_2": matrix.factors[0]}
    if form.code == "fp4":
        factors = {"weight_global_scale": 1 / matrix.factors[:1], "input_global_scale": np.ones(1, np.float32)}
        return {"weight_packed": _across(codes, 4), "weight_scale": scales} | factors
    if form.packs:
        tensors = {"weight_packed": _across(codes, bits).view(np.int32), "weight_shape": np.array(codes.shape)}
        zeros = _down(zeros, bits)
    else:
        tensors = {"weight": (codes - 2 ** (bits - 1)).view(np.int8)}
        zeros = (zeros[blocks] - 2 ** (bits - 1)).view(np.int8).reshape(scales.shape)
    tensors |= {} if form.symmetric else {"weight_zero_point": zeros}
    return tensors | {"weight_scale": scales} | ({"weight_g_idx": matrix.groups} if form.act_order else {})


def _across(values, bits):
    return np.ascontiguousarray(values if bits == 8 else values[:, ::2] | values[:, 1::2] << 4)


def _down(values, bits):
    return _words(values.reshape(-1, 32 // bits, values.shape[1]), bits)


def _words(values, bits):
    """From [words, values of a word, columns]."""
    return sum(values[:, place].astype(np.uint32) << (bits * place) for place in range(32 // bits)).view(np.int32)


def _experts(name, stack, flipped, form, pack, stays):
    """Block FP8 is published stacked. The other formats' tools mostly make a module of each expert's matrix."""

    def turned(tensor):
        return tensor.transpose(0, 2, 1) if flipped else tensor

    matrices, (prefix, _, kind) = turned(stack).astype(np.float32, order="C"), name.rpartition(".")
    stays = stays or (form.method == "fp8" and form.block[1])
    modules = [kind] if stays or kind == "down_proj" else ["gate_proj", "up_proj"]
    results = [[pack(half, form) for half in np.split(matrix, len(modules))] for matrix in matrices]
    if stays:
        stacks = {part: np.stack([parts[part] for ((parts, _),) in results]) for part in results[0][0][0]}
        tensors = {name + part.removeprefix("weight"): turned(t) for part, t in stacks.items() if "weight" in part}
    else:
        tensors = {
            f"{prefix}.{number}.{module}.{part}": value
            for number, halves in enumerate(results)
            for module, (parts, _) in zip(modules, halves, strict=True)
            for part, value in parts.items()
        }
    return tensors, lambda: turned(
        np.stack([np.concatenate([weights() for _, weights in halves]) for halves in results])
    )
