"""Adapters as people save them, and those that are refused."""

import codecs
import json
import pickle
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from support import tiny
from support.adapters import CONFIG, WEIGHTS, edit_adapter, random_adapter, write_adapter
from vlmesh.common.errors import RestartError, VlmeshError
from vlmesh.llm_stage.weights.adapters import AdapterWeights
from vlmesh.models import open_model
from vlmesh.models.adapters import Adapter

Q, LAST = (f"base_model.model.model.layers.{place}" for place in ("0.self_attn.q_proj", "3.mlp.up_proj"))
ZEROS = np.zeros((4, 64), np.float32)


@pytest.fixture
def folder(tmp_path, tiny_text):
    return random_adapter(tmp_path / "adapter", tiny_text)


@pytest.fixture
def load(tiny_text):
    def load(folder, base=tiny_text):
        return Adapter.open("sql", str(folder), *open_model(str(base)))

    return load


@pytest.fixture
def share(tiny_text, load):
    return lambda folder, layers: AdapterWeights(load(folder), *open_model(str(tiny_text)), layers)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, r"use_dora = true \(DoRA\).*merge_and_unload"),
        ({"lora_bias": True}, "lora_bias = true"),
        ({"bias": "lora_only"}, 'bias = "lora_only"'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head.*merge_and_unload"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 3], [2, 4]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA.*only peft runs it"),
        *(
            ({"init_lora_weights": start}, f"{start}.*changes the base")
            for start in ("pissa_niter_4", "olora", "loftq")
        ),
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"peft_type": None}, "no LoRA in peft's format"),
        ({"kasa_config": {"beta": 1}}, "kasa_config.*may change answers"),
        ({"r": 8}, r"shapes \[4, 128\] and \[64, 4\].*the rank 8"),
        ({"rank_pattern": {"v_proj": 2}}, "v_proj.*the rank 2"),
        ({"r": 0}, "r: Input should be greater than 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha: .*finite"),
        ({"alpha_pattern": {"q_proj(": 1}}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, "down_proj, which adapter_config.json does not target"),
        ({"target_modules": r".*\.[012]\..*"}, r"layers\.3.*does not target"),
        ({"layers_to_transform": [0, 1, 3]}, r"layers\.2.*does not target"),
        ({"exclude_modules": ["o_proj"]}, "o_proj.*does not target"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_named(folder, load, config, cause):
    tiny.edit_config(folder, CONFIG, **config)
    with pytest.raises(VlmeshError, match=f"^the adapter sql: .*{cause}"):
        load(folder)
    with pytest.raises(VlmeshError, match=cause):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q}.lora_magnitude_vector": ZEROS[0]}, "lora_magnitude_vector is no part of a LoRA pair"),
        ({f"{Q}.base_layer.bias": ZEROS[0]}, "bias is no part"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": ZEROS}, "adapts an embedding.*merge_and_unload"),
        ({"base_model.model.model.layers.0.mlp.experts.base_layer.lora_A.weight": ZEROS}, "routed experts"),
        ({"base_model.model.model.layers.0.mlp.experts.2.up_proj.lora_A.weight": ZEROS}, "routed experts"),
        ({f"{Q}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
        ({f"{Q}.lora_A.other.weight": ZEROS}, "are for the same place"),
        ({f"{Q}.lora_A.weight": ZEROS.astype(np.int8)}, "stored as I8"),
        ({f"{Q}.lora_A.weight": np.zeros(0, np.float32)}, r"has shapes \[0\]"),
        ({"base_model.model.lm_head.weight": np.zeros((450, 64), np.float32)}, "lm_head.weight differs from the base"),
    ],
    ids=range(10),
)
def test_a_tensor_that_is_not_applied_is_named(folder, load, tensors, cause):
    def edit(stored):
        stored |= tensors
        for name in (name for name, tensor in tensors.items() if tensor is None):
            del stored[name]

    with pytest.raises(VlmeshError, match=f"^the adapter sql: .*{cause}"):
        load(edit_adapter(folder, edit))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"model.layers.0.self_attn.k_proj": (64, 64)}, r"k_proj fits a weight of shape \[64, 64\].*\[32, 64\]"),
        ({"model.layers.4.self_attn.q_proj": (64, 64)}, r"layers\.4.*no such linear module"),
        ({"model.layers.0.self_attn.qkv_proj": (128, 64)}, "qkv_proj, and the model has no such"),
        ({"model.embed_tokens": (448, 64)}, "embed_tokens, and the model has no such"),
    ],
)
def test_one_for_another_base_is_refused_with_both_names(tmp_path, tiny_text, load, shapes, cause):
    with pytest.raises(VlmeshError, match=f"{cause}.*made for org/larger, and the model is {tiny_text}"):
        load(write_adapter(tmp_path, "org/larger", shapes))
    with pytest.raises(VlmeshError, match=cause):
        open_model(str(write_adapter(tmp_path, tiny_text, shapes)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is cut short.*tensor base_model.* ends at"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "no safetensors header"),
        (lambda path: path.write_bytes(b""), "no safetensors header"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"[4,64]", b"[4,32]", 1)), "do not fit its shape"),
        (lambda path: edit_adapter(path.parent, dict.clear), "holds no LoRA pair"),
        (lambda path: path.rename(path.with_suffix(".bin")), "pickle.*never read"),
        (lambda path: path.unlink(), f"has no {WEIGHTS}"),
        (lambda path: path.with_name(CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda path: path.with_name(CONFIG).write_text("{"), f"cannot read .*{CONFIG}"),
    ],
)
def test_a_broken_file_is_named(folder, load, damage, cause):
    damage(folder / WEIGHTS)
    for attempt in (load, open_model):
        with pytest.raises(VlmeshError, match=f"^the adapter .*{cause}"):
            attempt(str(folder))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_values_that_are_no_numbers_are_refused_as_it_is_opened(folder, load, dtype):
    def with_value(value):
        values = ZEROS.astype(dtype)
        values.put(-1, value)
        return edit_adapter(folder, lambda tensors: tensors.update({f"{LAST}.lora_A.weight": values}))

    load(with_value(-65504))
    for value in (np.inf, -np.inf, np.nan, -np.nan):
        with pytest.raises(VlmeshError, match=f"sql: tensor {LAST}.lora_A.weight holds values that are no numbers"):
            load(with_value(value))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("module", "layers"), [("lm_head", range(2, 4)), ("model.embed_tokens", range(2))])
def test_a_whole_copy_must_equal_the_bases(folder, tiny_text, share, module, layers, dtype):
    copies = {f"base_model.model.{module}.weight": load_file(tiny_text / "model.safetensors")[f"{module}.weight"]}
    edit_adapter(folder, lambda tensors: tensors.update({name: copy.astype(dtype) for name, copy in copies.items()}))
    share(folder, layers)
    edit_adapter(folder, lambda tensors: tensors[next(iter(copies))].put(-1, 9))
    share(folder, range(1, 3))
    with pytest.raises(VlmeshError, match=f"{module}.weight differs from the base's.*merge_and_unload"):
        share(folder, layers)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_pairs_of_16_bits(folder, share, dtype):
    exact = share(folder, range(1)).read("layers.0.q.weight")
    edit_adapter(folder, lambda tensors: tensors.update({name: t.astype(dtype) for name, t in tensors.items()}))
    for ours, theirs in zip(share(folder, range(1)).read("layers.0.q.weight"), exact, strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, rtol=2**-8, atol=1e-7)


def test_the_digest_is_of_settings_and_weights_and_not_of_their_layout_or_place(folder, tmp_path, load):
    adapter, copy = load(folder), shutil.copytree(folder, tmp_path / "é copy")
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=2, sort_keys=True).replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        (copy / CONFIG).write_bytes(data)
        assert load(copy).digest == adapter.digest
    tiny.edit_config(folder, CONFIG, lora_alpha=9)
    edit_adapter(copy, lambda tensors: tensors[f"{LAST}.lora_A.weight"].put(7, 0))
    assert len({adapter.digest, load(folder).digest, load(copy).digest}) == 3


def test_nulls_and_settings_that_are_off_change_nothing(folder, share):
    before = share(folder, range(1)).read("layers.0.q.weight")
    nulls = dict.fromkeys(("rank_pattern", "alpha_pattern", "use_rslora", "layers_pattern", "bias", "next_years"))
    tiny.edit_config(folder, CONFIG, **nulls, modules_to_save=[], use_next_years=False, lora_dropout=0.1)
    np.testing.assert_array_equal(share(folder, range(1)).read("layers.0.q.weight").b, before.b)


def test_weights_that_changed_since_the_start_are_not_read(folder, tiny_text, load):
    weights = AdapterWeights(pickle.loads(pickle.dumps(load(folder))), *open_model(str(tiny_text)), range(4))
    (folder / WEIGHTS).touch()
    weights.read("layers.0.q.weight")
    random_adapter(folder, tiny_text, seed=1)
    with pytest.raises(RestartError, match=f"sql: .*{WEIGHTS} has changed"):
        weights.read("layers.0.q.weight")
