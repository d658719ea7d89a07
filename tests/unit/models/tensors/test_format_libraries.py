"""What each format's own library packs, we read as that library does."""

import pytest

from support import tiny
from support.format_libraries import KINDS, packed_by_auto_round, packed_by_library
from support.quantised import quantised_copy
from support.stored_weights import assert_same_weights, pair, weights_of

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


@pytest.mark.parametrize(("packing", "kind"), [("auto_round:auto_gptq", "gptq-rows"), ("auto_round", "gptq-v2")])
def test_auto_rounds_weights_are_those_that_it_was_given_also_with_zero_points_of_0(tmp_path, packing, kind):
    plain = tiny.llama(tmp_path / "plain", num_hidden_layers=1)
    tiny.edit_tensors(plain, lambda tensors: tensors["model.layers.0.self_attn.q_proj.weight"][::3].abs_())
    folders = pair(plain, tmp_path, kind, pack=packed_by_auto_round)
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32 if kind == "gptq-v2" else -1, "sym": False}
    tiny.edit_config(folders[0], quantization_config=settings | {"packing_format": packing})
    assert len(assert_same_weights(*folders)) == 7
    assert (weights_of(folders[0]).read_quantised("layers.0.q.weight").zeros == 0).any()
