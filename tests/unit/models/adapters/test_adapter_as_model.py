"""An adapter's folder or hub id as the model: its base, its own files, its revision and its tower."""

import hashlib
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

from support import families, tiny
from support.adapters import CONFIG, WEIGHTS, edit_adapter, merged_copy, random_adapter, write_adapter
from support.hub import MockHub
from support.quantised import quantised_copy
from support.stages import Stages
from vlmesh import kernels
from vlmesh.cli.local.nodes import join_command
from vlmesh.cli.settings import ServeSettings
from vlmesh.common.errors import VlmeshError
from vlmesh.common.settings import ComponentSettings
from vlmesh.component.process import _open_checkpoint
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.adapters import Adapter
from vlmesh.models.checkpoint import SINGLE_FILE, Checkpoint
from vlmesh.models.tokenization.tokenizer_files import check_tokenizer_files
from vlmesh.planning.tower_precision import TowerFootprint
from vlmesh.tokenizer.template import find_templates
from vlmesh.verify.report import verify
from vlmesh.verify.settings import VerifySettings
from vlmesh.vision_encoder.towers import checked, load_tower
from vlmesh.vision_encoder.towers.weights import Source, TowerWeights

FC1 = "model.vision_model.encoder.layers.1.mlp.fc1"
TOWER = {FC1: (64, 32)}


@pytest.fixture
def folder(tmp_path, tiny_text):
    return random_adapter(tmp_path / "adapter", tiny_text)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        hub.patch(monkeypatch, tmp_path / "cache")
        yield hub


def test_the_revision_covers_base_and_adapter_and_the_adapters_own_files(tmp_path, tiny_text):
    base = shutil.copytree(tiny_text, tmp_path / "base")
    folder, plain = random_adapter(tmp_path / "adapter", base), Checkpoint.open(str(base)).revision
    first = Checkpoint.open(str(folder))
    assert (first.name, first.folder, first.bare.revision) == (str(folder), base, plain)
    assert Checkpoint.open(first.name, first.revision).revision == first.revision
    revisions = [plain, first.revision]
    for change in (
        lambda: edit_adapter(folder, lambda tensors: next(iter(tensors.values())).put(100, 0)),
        lambda: (folder / "chat_template.jinja").write_text("{{ messages }}"),
        lambda: (folder / "generation_config.json").write_text("{}"),
        lambda: tiny.edit_config(base, rms_norm_eps=1e-3),
    ):
        change()
        revisions.append(Checkpoint.open(str(folder)).revision)
    assert len(set(revisions)) == len(revisions)
    with pytest.raises(VlmeshError, match="have changed"):
        first.check_revision()


@pytest.mark.parametrize(("start", "path"), [(".", "base"), ("adapter", "../base"), ("/", "../base")])
def test_a_relative_base_is_found_from_here_or_from_the_adapter(folder, tiny_text, monkeypatch, start, path):
    (folder.parent / "base").symlink_to(tiny_text)
    tiny.edit_config(folder, CONFIG, base_model_name_or_path=path)
    monkeypatch.chdir(folder.parent / start)
    assert Checkpoint.open(str(folder)).folder.samefile(tiny_text)


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ("/content/drive/base", "for /content/drive/base: there is no folder"),
        ("org/gone", "for org/gone: cannot find org/gone"),
        (None, "that names no base model"),
        ("../adapter", "adapters are not stacked"),
    ],
)
def test_a_missing_base_is_named_with_the_ways_out(folder, hub, base, cause):
    tiny.edit_config(folder, CONFIG, base_model_name_or_path=base)
    with pytest.raises(VlmeshError, match=f"is an adapter .*{cause}.*base_model_name_or_path.*--lora-modules"):
        open_model(str(folder))


@pytest.mark.parametrize("named", ["its original", "itself", None, "/gone", "org/gone"])
def test_weights_beside_it_are_its_base_and_a_config_alone_is_not(folder, tiny_text, hub, caplog, named):
    (folder / "config.json").write_text('{"model_type": "unknown"}')
    assert open_model(str(folder))[0].folder == tiny_text
    shutil.copytree(tiny_text, folder, dirs_exist_ok=True)
    paths = {"its original": str(tiny_text), "itself": f"../{folder.name}"}
    tiny.edit_config(folder, CONFIG, base_model_name_or_path=paths.get(named, named))
    checkpoint, model = open_model(str(folder))
    assert (checkpoint.folder, checkpoint.adapter.path) == (folder, folder / WEIGHTS)
    assert ("merged already" in caplog.text) == ("gone" in str(named))
    StageWeights(checkpoint, model, range(4))


@pytest.mark.parametrize("named", ["a folder", "org/base"])
def test_it_is_not_applied_to_weights_beside_it_that_have_it_merged(folder, tmp_path, tiny_text, hub, named):
    hub.add("org/base", tiny_text)
    tiny.edit_config(folder, CONFIG, base_model_name_or_path=named if "/" in named else str(tiny_text))
    both = shutil.copytree(folder, merged_copy(tmp_path / "both", tiny_text, folder), dirs_exist_ok=True)
    hub.add("org/both", both)
    for name in (str(both), "org/both"):
        checkpoint = Checkpoint.open(name)
        assert checkpoint.fetch(SINGLE_FILE).read_bytes() == (tiny_text / SINGLE_FILE).read_bytes()
        assert Checkpoint.open(name, checkpoint.revision).revision == checkpoint.revision


def test_quantised_weights_beside_it_are_its_base(folder, tmp_path, tiny_text):
    both = shutil.copytree(folder, quantised_copy(tiny_text, tmp_path / "both", "awq", 32), dirs_exist_ok=True)
    checkpoint, model = open_model(str(both))
    assert checkpoint.adapter.config.base_model_name_or_path == str(tiny_text)
    assert (checkpoint.folder, model.quant_method) == (both, "awq")


def test_as_unsloth_saves_it(folder, tmp_path, tiny_text, hub):
    packed = shutil.copytree(tiny_text, tmp_path / "packed")
    tiny.edit_config(packed, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    hub.add(name := "unsloth/tiny-unsloth-bnb-4bit", packed)
    commit = hub.add("unsloth/tiny", tiny_text)
    tiny.edit_config(folder, CONFIG, base_model_name_or_path=name, revision="unsloth", unsloth_training_method="qlora")
    with pytest.raises(VlmeshError, match=f"is an adapter for {name}: .*bitsandbytes.*such as unsloth/tiny, .*`$"):
        open_model(str(folder))
    shutil.copytree(tiny_text, folder, dirs_exist_ok=True)
    with pytest.raises(VlmeshError, match=r"bitsandbytes.*have it merged, serve a copy"):
        open_model(str(folder))
    tiny.edit_config(folder, CONFIG, base_model_name_or_path="unsloth/tiny")
    assert open_model(str(folder))[0].bare.revision == commit


def test_from_the_hub_both_commits_are_pinned_and_shards_come_from_the_base(folder, tmp_path, tiny_text, hub):
    old = hub.add("org/base", tiny_text)
    tiny.edit_config(folder, CONFIG, base_model_name_or_path="org/base")
    commit = hub.add("org/sql", folder)
    checkpoint, model = open_model("org/sql")
    assert checkpoint.revision == f"{commit}+{old}"
    assert SINGLE_FILE not in hub.downloads("org/base")
    StageWeights(checkpoint, model, range(4))
    assert SINGLE_FILE in hub.downloads("org/base")
    assert Adapter.open("sql", "org/sql", checkpoint, model).digest == checkpoint.adapter.digest

    tiny.edit_config(newer := shutil.copytree(tiny_text, tmp_path / "newer"), rms_norm_eps=1e-3)
    new = hub.add("org/base", newer)
    assert Checkpoint.open("org/sql").revision == f"{commit}+{new}"
    assert Checkpoint.open("org/sql", checkpoint.revision).revision == checkpoint.revision
    tiny.edit_config(folder, CONFIG, revision=old)
    local = Checkpoint.open(str(folder))
    assert local.bare.revision == old
    command = join_command(ServeSettings(model=str(folder), nnodes=2, advertise_host="127.0.0.1"), local, [50051], 2)
    assert f"join {folder} --revision {local.revision} " in command


def test_a_refused_one_is_not_downloaded(folder, hub):
    tiny.edit_config(folder, CONFIG, use_dora=True)
    hub.add("org/dora", folder)
    with pytest.raises(VlmeshError, match=r"org/dora.*DoRA"):
        open_model("org/dora")
    assert WEIGHTS not in hub.downloads("org/dora")


def test_its_own_files_overrule_the_bases(tmp_path, tiny_vlm):
    folder = random_adapter(tmp_path, tiny_vlm)
    checkpoint, model = open_model(str(folder))
    assert find_templates(checkpoint, None, has_processor=True) == {"default": tiny.VISION_TEMPLATE}
    assert check_tokenizer_files(checkpoint, model).path.parent == tiny_vlm
    tiles = model.vision.layout(300, 200, None).num_tiles

    tiny.tokenizer("mine").save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 77}')
    images = checkpoint.image_processor_config() | {"size": {"longest_edge": 128}}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))  # the base has it in processor_config.json
    checkpoint, model = open_model(str(folder))
    assert find_templates(checkpoint, None, has_processor=True) == {"default": "mine"}
    assert check_tokenizer_files(checkpoint, model).path.parent == folder
    assert 77 in model.stop_token_ids
    assert model.vision.layout(300, 200, None).num_tiles < tiles


def test_an_older_form_of_template_still_overrules_the_bases(folder):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "mine"}')
    assert find_templates(Checkpoint.open(str(folder)), None, has_processor=False) == {"default": "mine"}


def test_a_named_adapter_may_have_a_frozen_tower_but_not_a_trained_one(tmp_path, tiny_vlm):
    tower, text = write_adapter(tmp_path / "tower", tiny_vlm, TOWER), random_adapter(tmp_path / "text", tiny_vlm)
    with pytest.raises(VlmeshError, match=f"ocr: it changes the vision tower .{FC1}.*vlmesh serve {tower}"):
        Adapter.open("ocr", str(tower), *open_model(str(tiny_vlm)))
    with pytest.raises(VlmeshError, match=f"sql is for the bare base, but the model {tower} .* changes the vision"):
        Adapter.open("sql", str(text), *open_model(str(tower)))
    edit_adapter(tower, lambda tensors: tensors[f"base_model.model.{FC1}.lora_B.weight"].fill(0))
    Adapter.open("ocr", str(tower), *open_model(str(text)))
    assert not open_model(str(tower))[1].vision.is_adapted


def test_an_encoder_of_anothers_making_is_refused_a_trained_tower(tmp_path, tiny_vlm):
    tower, text = write_adapter(tmp_path / "tower", tiny_vlm, TOWER), random_adapter(tmp_path / "text", tiny_vlm)
    for role, folder in ("vision-encoder", text), ("tokenizer", tower):
        assert _open_checkpoint(role, ComponentSettings(model=str(folder))).adapter
    with pytest.raises(VlmeshError, match="adapts the vision tower"):
        _open_checkpoint("vision-encoder", ComponentSettings(model=str(tower)))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [({FC1: (64, 48)}, r"shape \[64, 48\], and the model's is \[64, 32\]"), ({f"{FC1}0": (64, 32)}, "no such module")],
)
def test_a_pair_that_the_tower_cannot_take_is_named(tmp_path, tiny_vlm, shapes, cause):
    checkpoint, model = open_model(str(write_adapter(tmp_path, tiny_vlm, shapes)))
    with pytest.raises(VlmeshError, match=f"the adapter {tmp_path}: .*{FC1}.*{cause}"):
        load_tower(checkpoint, model.vision, "float32", 1)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("narrow"), "smolvlm2", torch.bfloat16)


def test_rounding_to_16_bits_keeps_a_change_far_below_one_step(tmp_path, narrow):
    def read(folder, dtype):
        name, checkpoint = f"{FC1}.weight", Checkpoint.open(str(folder))
        weights = TowerWeights(checkpoint, (FC1,), {name: (76, 48)}, lambda _: Source((name,)), (f"{FC1}.bias",))
        weights.merger.dtype = np.dtype(dtype)
        return weights.read(name)

    folder, base = write_adapter(tmp_path, narrow, {FC1: (76, 48)}, strength=5e-4), read(narrow, np.float32)
    exact, rounded = read(folder, np.float32), read(folder, ml_dtypes.bfloat16)

    def kept(weights):
        change = exact - base
        return np.vdot(weights.astype(np.float32) - base, change) / np.vdot(change, change)

    assert kept(exact.astype(ml_dtypes.bfloat16)) < 0.5
    assert kept(rounded) == pytest.approx(1, abs=0.15)
    assert rounded.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(rounded.astype(np.float32), exact, rtol=2**-7)
    np.testing.assert_array_equal(rounded, read(folder, ml_dtypes.bfloat16))


@pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())
def test_the_native_tower_holds_merged_weights_unrounded_and_the_plan_counts_them(tmp_path, narrow, monkeypatch):
    shapes = {FC1: (76, 48), "model.vision_model.encoder.layers.0.self_attn.k_proj": (48, 48)}
    checkpoint, model = open_model(str(write_adapter(tmp_path, narrow, shapes, strength=1)))
    base = open_model(str(narrow))
    path = narrow / SINGLE_FILE
    monkeypatch.setitem(checked.CHECKED, path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
    assert load_tower(base[0], base[1].vision, "auto", 1).arithmetic.startswith("int8")
    tiles = [np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)]
    towers = (load_tower(checkpoint, model.vision, dtype, 1) for dtype in ("float32", "auto", "bfloat16"))
    exact, unasked, rounded = (tower.encode(tiles)[0] for tower in towers)
    bare = load_tower(base[0], base[1].vision, "float32", 1).encode(tiles)[0]
    change = np.linalg.norm(exact - bare)
    assert np.linalg.norm(unasked - exact) < 0.05 * change
    assert np.linalg.norm(rounded - exact) < 0.1 * change
    assert load_tower(checkpoint, model.vision, "auto", 1).arithmetic.startswith("stored")
    sizes = [TowerFootprint.of(each.vision, "auto", None).weight_bytes for each in (model, base[1])]
    assert sizes[0] == 2 * sizes[1]


def test_on_a_quantised_base_the_pairs_are_added_to_the_stored_values(tmp_path, tiny_vlm):
    quantised_copy(tiny_vlm, tmp_path / "awq", "awq", 32, exact=tmp_path / "exact", modules=r".*\.mlp\..*")
    shapes, tiles = TOWER | {"model.text_model.layers.2.mlp.down_proj": (64, 128)}, [np.full((64, 64, 3), 90, np.uint8)]
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "awq", shapes)
    results = []
    for folder in (adapter, merged_copy(tmp_path / "merged", tmp_path / "exact", adapter)):
        checkpoint, model = open_model(str(folder))
        assert model.vision.is_quantised == (folder == adapter)
        (logits,) = Stages(folder, ["torch"] * 2, [1, 3]).logits([list(range(60, 70))], 10)
        results.append((logits[9], load_tower(checkpoint, model.vision, "float32", 1).encode(tiles)[0]))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_beside", [False, True])
def test_verify_runs_it_on_both_sides(tmp_path, tiny_vlm, is_beside):
    base = shutil.copytree(tiny_vlm, tmp_path / "base")
    tiny.edit_tensors(base, lambda tensors: tensors["model.text_model.norm.weight"].fill_(1))  # so noise is added
    shapes = TOWER | {"model.text_model.layers.2.mlp.down_proj": (64, 128)}
    targets = r".*(text_model.*2.mlp.down_proj|1.mlp.fc1)"
    folder = write_adapter(tmp_path / "adapter", base, shapes, target_modules=targets)
    if is_beside:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    verify(VerifySettings(model=str(folder)))
    with pytest.raises(VlmeshError, match="vision"):
        verify(VerifySettings(model=str(folder), reference=str(base)))
