"""What peft saves for each family, against the weights of peft's own merge."""

import shutil

import numpy as np
import pytest
import torch

from support import families, mllama, random_decoders
from support.adapters import edit_adapter, merged_copy, random_adapter, trained_adapter
from support.paths import GOLDEN
from support.pictures import noise, user
from support.reference import Reference
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.llm_stage.weights.adapters import AdapterWeights
from vlmesh.models import open_model
from vlmesh.models.spec import EMBEDDING, LAYER_EMBEDDING
from vlmesh.vision_encoder.towers import load_tower

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PICTURE = noise(70, 50)
QUICK = ("phi4-mini", "qwen3.5-moe")


def changed_matrices(adapter, merged):
    """Their names, after checking each tensor of each rank of two stages."""
    (checkpoint, model), expected, changed = open_model(str(adapter)), open_model(str(merged)), set()
    count, ranks = model.decoder.num_layers, model.decoder.tensor_parallel_sizes()[-1]
    for layers, rank, num_ranks in [(range(count), 0, 1), (range(1, count), ranks - 1, ranks), (range(1), 0, ranks)]:
        share = layers, rank, num_ranks
        base, theirs = StageWeights(checkpoint, model, *share), StageWeights(*expected, *share)
        pairs = AdapterWeights(checkpoint.adapter, checkpoint, model, *share)
        for name, _ in model.decoder.tensors(layers):
            ours = base.read(name).astype(np.float32)
            if name in pairs:
                a, b = pairs.read(name)
                ours += b @ a
                assert not ours.size or np.abs(b @ a).max() > 1e-3, name
                changed.add(name)
            np.testing.assert_allclose(ours, theirs.read(name).astype(np.float32), atol=1e-5, err_msg=name)
    return changed


def all_matrices(folder):
    decoder = open_model(str(folder))[1].decoder
    shapes = dict(decoder.tensors(range(decoder.num_layers)))
    return {name for name, shape in shapes.items() if len(shape) == 2} - {EMBEDDING, LAYER_EMBEDDING}


def adapt(tmp_path, base, **config):
    """The adapter's folder and that of peft's merged model. Neither half of a pair starts as zeros."""
    oracle = trained_adapter(tmp_path / "adapter", base, num_steps=0, init_lora_weights=False, **config)
    merged = shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("*.safetensors"))
    oracle.model.save_pretrained(merged)
    return tmp_path / "adapter", merged


def everything(base):
    """The targets for all linear modules, the routers and a tower's convolution."""
    modules = dict(Reference(base).model.named_modules())
    kinds = torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d
    linear = [name for name, module in modules.items() if isinstance(module, kinds) and "subsample" not in name]
    routers = [f"{name}.weight" for name in modules if name.endswith("mlp.gate")]
    return {"target_modules": linear, "target_parameters": routers or None}


def image_rows(folder):
    checkpoint, model = open_model(str(folder))
    tower = load_tower(checkpoint, model.vision, "float32", 1)
    return np.concatenate(tower.encode(tower.cut(PICTURE, model.vision.layout(*PICTURE.size, None))))


@pytest.mark.parametrize(
    "name",
    [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "qwen3-moe", "gemma3", "gemma4-e"))],
)
def test_every_linear_module_of_a_decoder(tmp_path, name):
    base = random_decoders.save(tmp_path / "base", name)
    assert changed_matrices(*adapt(tmp_path, base, **everything(base))) == all_matrices(base)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name in families.FAMILIES if "original" not in name), "mllama"])
def test_every_linear_module_of_a_vision_model(tmp_path, name):
    base = mllama.checkpoint(tmp_path / "base") if name == "mllama" else families.save(tmp_path / "base", name)
    adapter, merged = adapt(tmp_path, base, **everything(base))
    assert changed_matrices(adapter, merged) == all_matrices(base)
    expected = image_rows(merged)
    np.testing.assert_allclose(image_rows(adapter), expected, atol=1e-4 * np.abs(expected).max())
    assert np.abs(image_rows(base) - expected).max() > 0.1 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["codeshell", "internvl2-internlm2"])
def test_fused_modules_of_models_that_transformers_lacks(tmp_path, name):
    adapter = random_adapter(tmp_path / "adapter", GOLDEN / name, head=name != "codeshell")
    changed = changed_matrices(adapter, merged_copy(tmp_path / "merged", GOLDEN / name, adapter))
    assert changed | {"head.weight"} == all_matrices(GOLDEN / name)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ({"use_rslora": True, "lora_alpha": 3, "fan_in_fan_out": True}, 28),
        ({"rank_pattern": {"k_proj": 2, r"layers\.1\..*": 6}, "alpha_pattern": {"^model.layers.2.mlp.up_proj": 1}}, 28),
        ({"target_modules": ["v_proj", "mlp.up_proj"], "layers_to_transform": [1, 3], "layers_pattern": "layers"}, 4),
        ({"target_modules": ["q_proj"], "layers_to_transform": 0}, 1),
        ({"target_modules": r".*\.[02]\.self_attn\.[qo]_proj", "exclude_modules": ["2.self_attn.q_proj"]}, 3),
    ],
    ids=["rslora", "patterns", "layers", "one layer", "regex"],
)
def test_settings_that_scale_or_choose_pairs(tmp_path, tiny_text, config, count):
    assert len(changed_matrices(*adapt(tmp_path, tiny_text, **config))) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("qwen2.5-vl", {".model.language_model.": ".model.", ".model.model.visual.": ".model.visual."}),
        (
            "gemma3",
            {
                "model.language_model.": "language_model.model.",
                "model.lm_head": "model.language_model.lm_head",
                "model.model.vision_tower.": "model.vision_tower.vision_model.",
            },
        ),
        ("smolvlm2", {"base_model.model.": "", "A.weight": "A.default.weight", "B.weight": "B.default.weight"}),
    ],
)
def test_paths_of_older_transformers_and_of_other_trainers(tmp_path, name, renames):
    base = families.save(tmp_path / "base", name)
    targets = sorted({path.rpartition(".")[2] for path in everything(base)["target_modules"]} - {"0", "2"})
    adapter, merged = adapt(tmp_path, base, target_modules=targets)

    def rename(tensors):
        for old, new in renames.items():
            found = [name for name in tensors if old in name]
            assert found, old
            tensors |= {name.replace(old, new): tensors.pop(name) for name in found}

    assert changed_matrices(edit_adapter(adapter, rename), merged) == all_matrices(base)
    expected = image_rows(merged)
    np.testing.assert_allclose(image_rows(adapter), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_a_tower_trained_on_a_picture_gives_the_rows_of_pefts_merged_model(tmp_path, tiny_vlm, vlm_reference):
    inputs = vlm_reference.inputs([user(PICTURE, "what is in this")])
    oracle = trained_adapter(tmp_path, tiny_vlm, inputs=dict(inputs))
    expected = oracle.image_rows(inputs)
    np.testing.assert_allclose(image_rows(tmp_path), expected, atol=1e-4)
    assert np.abs(image_rows(tiny_vlm) - expected).max() > 0.1
