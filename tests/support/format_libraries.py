"""Each format's own library as the packer for `quantised_copy`, and as the oracle for what it has packed.

Scales are handed back to a library in float32, so that it does not round the weights that it gives.
"""

import functools
import importlib.util
import sys
import types

import ml_dtypes
import numpy as np
import torch

from .engine import run
from .environments import UV, made_once
from .quantised import FP8, rounded, settings

KINDS = (
    *("awq", "gptq", "gptq-act-order", "gptq-v2", "gptq-rows", "gptq-int8"),
    *("w4a16", "w4a16-asym", "w8a16", "w8a8", "w8a8-asym", "fp8-rows", "fp8-compressed-block", "nvfp4", "fp8-block"),
)
_NARROW = {torch.bfloat16: (torch.int16, ml_dtypes.bfloat16), torch.float8_e4m3fn: (torch.uint8, FP8)}


def packed_by_library(weights, form):
    pack = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}
    with torch.no_grad():
        tensors, dequantised = pack[form.method](torch.from_numpy(weights), form)
    assert dequantised.dtype == torch.float32
    return {name: _to_numpy(tensor.contiguous()) for name, tensor in tensors.items()}, dequantised.numpy


def packed_by_auto_round(weights, form):
    """The oracle is what it was given: its own kernel misreads the neighbour of a zero point of 0."""
    name = "qlinear_torch_zp" if form.method == "gptq" else "qlinear_torch"
    sys.modules["auto_round.utils"] = types.SimpleNamespace(_get_packing_device=lambda device: "cpu")
    module = single_file("auto-round==0.7.1", f"auto_round_extension/torch/{name}.py")
    linear, scales, zeros, _ = _calibrated(torch.from_numpy(weights), form)
    layer = module.QuantLinear(form.bits, form.block[1] or -1, *weights.shape[::-1], False)
    layer.device = "cpu"
    layer.pack(linear, scales, zeros)
    return {name: tensor.numpy() for name, tensor in layer.state_dict().items()}, linear.weight.detach().numpy


def _to_numpy(tensor):
    carrier, dtype = _NARROW.get(tensor.dtype, (None, None))
    return tensor.view(carrier).numpy().view(dtype) if carrier else tensor.numpy()


@functools.cache
def single_file(requirement, path):
    """These packages pin an old torch, so they come without dependencies and are never imported whole."""

    def install(folder):
        wheel = ["--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_28"]  # only Python is used of it
        run(*UV, "pip", "install", "--python", sys.executable, "--no-deps", *wheel, "--target", folder, requirement)

    folder, name = made_once(requirement.partition("=")[0], requirement, install), path.partition("/")[0]
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(folder / name)]
    spec = importlib.util.spec_from_file_location(f"{name}_oracle", folder / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _calibrated(weights, form, lowest_zero=0):
    """What calibration hands to a packer: a layer whose weights lie on the grid, and the grid."""
    matrix = rounded(weights.numpy(), form)
    linear = torch.nn.Linear(*weights.shape[::-1], bias=False, device="meta")
    scales = torch.from_numpy(matrix.scales.astype(np.float32))
    zeros = torch.full(scales.shape, 2.0 ** (form.bits - 1)) if form.symmetric else torch.from_numpy(matrix.zeros)
    zeros, groups = zeros.float().clamp(min=lowest_zero), torch.from_numpy(matrix.groups)
    linear.weight = torch.nn.Parameter((torch.from_numpy(matrix.codes) - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros, groups


def _awq(weights, form):
    gemm = single_file("autoawq==0.2.9", "awq/modules/linear/gemm.py")
    linear, scales, zeros, _ = _calibrated(weights, form)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, form.block[1], False, scales.T, zeros.T)
    dequantised = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, form.block[1])
    return layer.state_dict(), dequantised.T


def _gptq(weights, form):
    """It knows only the first format, in which it cannot pack a zero point of 0. The second adds one to each."""
    cuda = single_file("auto-gptq==0.7.1", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    linear, scales, zeros, groups = _calibrated(weights, form, lowest_zero=1)
    layer = cuda.QuantLinear(form.bits, form.block[1] or -1, *weights.shape[::-1], True, weight_dtype=torch.float32)
    layer.pack(linear, scales, zeros, groups)
    tensors = layer.state_dict() | {"scales": layer.scales.half(), "bias": layer.bias.half()}
    if form.method == "gptq_v2":
        tensors["qzeros"] = layer.qzeros + (0x11111111 if form.bits == 4 else 0x01010101)
    return tensors, layer(torch.eye(weights.shape[1])).T


def _compressed_tensors(weights, form):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = settings(form, [])
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    compressor, arguments = BaseCompressor.get_value_from_registry(config["format"]), scheme.weights
    block = [size or whole for size, whole in zip(form.block, weights.shape, strict=True)]
    high, low = (sign * torch.max_pool2d(sign * weights[None], block, ceil_mode=True)[0] for sign in (1, -1))
    if not any(form.block):
        high, low = high[0], low[0]
    factor = generate_gparam(low.min(), high.max()) if form.code == "fp4" else None
    scales, zeros = calculate_qparams(low, high, arguments, factor)
    scales = scales.to(torch.float8_e4m3fn if form.code == "fp4" else torch.bfloat16)
    given = {"weight": weights, "weight_scale": scales.float(), "weight_zero_point": zeros}
    tensors = compressor.compress(given | ({} if factor is None else {"weight_global_scale": factor}), scheme)
    if factor is None:
        dequantised = compressor.decompress(tensors, scheme)["weight"]
    else:  # these are the steps of `decompress`, which takes them in bfloat16
        values = unpack_fp4_from_uint8(tensors["weight_packed"], *weights.shape, torch.float32)
        dequantised = dequantize(values, scales.float(), args=arguments, global_scale=factor)
    return tensors | {"weight_scale": scales}, dequantised


def _fp8(weights, form):
    """transformers takes only whole blocks, so those at the edges are filled with zeros for it."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    (height, width), (down, across) = weights.shape, form.block
    quantise = Fp8Quantize(
        types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=form.block))
    )
    both = quantise.convert({"a.weight": torch.nn.functional.pad(weights, (0, -width % across, 0, -height % down))})
    tensors = {name.removeprefix("a."): tensor for name, tensor in both.items()}
    dequantised = quantise.reverse_op.convert(tensors)["weight"][:height, :width]
    return tensors | {"weight": tensors["weight"][:height, :width]}, dequantised
