"""What each format's own library packs, we read as that library does."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import tiny
from support.format_libraries import AUTO_GPTQ, KINDS, packed_by_library, single_file
from support.quantised import quantised_copy
from support.stored_weights import assert_same_weights, weights_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its widths fit groups of 128, but for the keys' and values', which are half a block high."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 384}
    return tiny.llama(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_the_librarys(wide, tmp_path, kind):
    quantised_copy(wide, tmp_path / "q", kind, exact=tmp_path / "exact", pack=packed_by_library)
    assert len(assert_same_weights(tmp_path / "q", tmp_path / "exact", num_ranks=2)) == 7


def test_a_zero_point_of_0_wraps_as_in_auto_gptqs_usual_kernel(tmp_path):
    plain, module = tiny.llama(tmp_path / "plain", num_hidden_layers=1), "model.layers.0.self_attn.q_proj."
    tiny.edit_tensors(plain, lambda tensors: tensors[module + "weight"][::3].abs_())
    folder = quantised_copy(plain, tmp_path / "q", "gptq-rows")
    old = single_file(AUTO_GPTQ, "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
    layer = old.QuantLinear(4, -1, 64, 64, False, weight_dtype=torch.float32)
    tensors = load_file(folder / "model.safetensors")
    layer.load_state_dict({name: tensors[module + name] for name in layer.state_dict()})
    ours = weights_of(folder).read_quantised("layers.0.q.weight")
    assert (ours.zeros == 0).any()
    np.testing.assert_array_equal(ours.dequantised(), layer(torch.eye(64)).T)
