"""Runs the linear layers of a tower's blocks at int8, through the native kernels. All else stays in float32."""

import hashlib

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ... import kernels
from ...common import host
from ...kernels.api import constants, new_matrix
from ...kernels.library import Kernels
from ...models.checkpoint import SINGLE_FILE, Checkpoint

_ACTIVATIONS = {"gelu": constants.GELU, "gelu_pytorch_tanh": constants.GELU_TANH, "silu": constants.SILU}

# The weight files that read small print at int8 as they do in transformers (`make bench ARGS=small-print`): each one's
# SHA-256, by its size. What rounding costs depends on the weights, so a fine-tuned copy is not among them.
CHECKED = {
    513_028_808: "74dea5904032e5ae99a2e0eef5179e6ac0f1dedc3ab0c7c2a5d4d387c843203e",  # SmolVLM-256M-Instruct
}


def is_fastest() -> bool:
    """Without VNNI it gains too little to be worth its error, and bfloat16 in hardware has far less of that."""
    return kernels.instruction_set() in ("avx512_vnni", "avx512_bf16") and not host.has_fast_bfloat16()


def was_checked(checkpoint: Checkpoint) -> bool:
    if checkpoint.shards() != [SINGLE_FILE]:
        return False
    path = checkpoint.fetch(SINGLE_FILE)
    digest = CHECKED.get(path.stat().st_size)
    with path.open("rb") as file:
        return digest is not None and hashlib.file_digest(file, "sha256").hexdigest() == digest


class _Product(nn.Module):
    """One linear layer, or two with an activation between them."""

    def __init__(self, library: Kernels, linears: list[nn.Linear], activation: int = constants.STORE) -> None:
        super().__init__()
        self._library, self._activation = library, activation
        self._matrices = [new_matrix(linear.out_features, linear.in_features, 8) for linear in linears]
        library.place(self._matrices)
        for matrix, linear in zip(self._matrices, linears, strict=True):
            bias = None if linear.bias is None else linear.bias.detach().numpy()
            library.pack(matrix, 0, linear.weight.detach().numpy(), bias)

    def forward(self, x: Tensor) -> Tensor:
        first, *second = self._matrices
        rows = self._library.linear(x.reshape(-1, x.shape[-1]).numpy(), first, self._activation, *second)
        return torch.from_numpy(rows).reshape(*x.shape[:-1], -1)


def _mlp_activation(module: nn.Module) -> int | None:
    """If the module is transformers' usual fc2(activation(fc1 x)), with an activation that the kernels have."""
    parts = dict(module.named_children())
    if parts.keys() != {"fc1", "activation_fn", "fc2"}:
        return None
    kind = type(parts["activation_fn"])
    return next((epilogue for name, epilogue in _ACTIVATIONS.items() if kind is type(ACT2FN[name])), None)


def convert(library: Kernels, module: nn.Module, in_block: bool = False) -> None:
    """Changes a float32 module in place. A projector stays exact: it costs little, and its error counts in full."""
    for name, child in list(module.named_children()):
        if in_block and isinstance(child, nn.Linear):
            setattr(module, name, _Product(library, [child]))
        elif in_block and (activation := _mlp_activation(child)):
            linears = [part for part in (child.fc1, child.fc2) if isinstance(part, nn.Linear)]
            setattr(module, name, _Product(library, linears, activation))
        else:
            convert(library, child, in_block or isinstance(child, nn.ModuleList))
