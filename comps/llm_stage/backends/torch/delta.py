"""The gated delta rule, in float32 whatever the arithmetic. `DeltaNet` says what it computes."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....models.layer_spec import DeltaNet
from ..base import Batch

LENGTH_EPS = 1e-6

_ROWS_AT_ONCE = 64


class DeltaWeights(NamedTuple):
    conv: Tensor
    """[channels, width]."""

    decay_log: Tensor
    decay_bias: Tensor
    norm: Tensor


def recur(x: Tensor, spec: DeltaNet, weights: DeltaWeights, batch: Batch, states: Tensor) -> Tensor:
    """`states` is [slots, `state_values`]: the convolution's last inputs, oldest first, and then the matrices."""
    heads, tail_size = spec.num_value_heads, (spec.conv_width - 1) * spec.conv_size
    mixed, z, b, a = x.float().split([spec.conv_size, spec.value_size, heads, heads], dim=1)
    strengths, decays = b.sigmoid(), -weights.decay_log.exp() * functional.softplus(a + weights.decay_bias)
    results = []
    for chunk, (start, end) in enumerate(itertools.pairwise(batch.row_starts.tolist())):
        source, last = int(batch.states_in[chunk]), start + int(batch.num_lasting[chunk])
        state = states[source] if source >= 0 else states.new_zeros(spec.state_values)
        tail = state[:tail_size].view(-1, spec.conv_size)
        matrices = state[tail_size:].view(heads, spec.key_dim, spec.value_dim)
        for first, stop in itertools.pairwise(sorted({*range(start, end, _ROWS_AT_ONCE), last, end})):
            inputs, rows = torch.cat([tail, mixed[first:stop]]), slice(first, stop)
            convolved = functional.silu((inputs.unfold(0, spec.conv_width, 1) * weights.conv).sum(-1))
            result, matrices = _advance(*_heads(convolved, spec), strengths[rows].T, decays[rows].T, matrices)
            results.append(result.transpose(0, 1))
            tail = inputs[stop - first :]
            if stop == last:
                states[int(batch.states_out[chunk])] = torch.cat([tail.flatten(), matrices.flatten()])
    normed = functional.rms_norm(torch.cat(results), [spec.value_dim], weights.norm, spec.norm_eps)
    return (normed.flatten(1) * functional.silu(z)).to(x.dtype)


def _heads(convolved: Tensor, spec: DeltaNet) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [value heads, rows, width]."""
    both, values = convolved.split([spec.conv_size - spec.value_size, spec.value_size], dim=1)
    both = both.unflatten(1, (2, spec.num_key_heads, spec.key_dim))
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + LENGTH_EPS)
    queries, keys = both.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=2).permute(1, 2, 0, 3)
    return queries * spec.key_dim**-0.5, keys, values.unflatten(1, (-1, spec.value_dim)).transpose(0, 1)


def _advance(
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, decays: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Several rows at once: what each adds to the state depends on those before it through a triangular system."""
    count = k.shape[1]
    later = torch.ones(count, count, dtype=torch.bool, device=k.device).tril(-1)
    # Summed for each pair of rows, since the difference of two long sums would lose the small ones.
    between = (decays[..., None] * later).cumsum(1).exp().tril()
    since_start, strengths = decays.cumsum(1).exp()[..., None], strengths[..., None]
    changes = strengths * (v - since_start * (k @ state))
    if count > 1:
        system = strengths * between * (k @ k.mT)
        changes = torch.linalg.solve_triangular(system, changes, upper=False, unitriangular=True)
    results = since_start * (q @ state) + (between * (q @ k.mT)) @ changes
    return results, since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ changes
