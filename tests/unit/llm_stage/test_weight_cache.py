"""Cached weights give the very results of packed ones, and never those of other weights."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support import random_decoders, tiny
from support.mesh import wait_for
from support.quantised import quantised_copy
from vlmesh.common import host
from vlmesh.common.errors import RestartError, VlmeshError
from vlmesh.kernels.library import Kernels
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.backends.base import BackendConfig
from vlmesh.llm_stage.batches import trial_chunk
from vlmesh.llm_stage.precision import Wanted
from vlmesh.llm_stage.rounding import importance
from vlmesh.llm_stage.runner import Runner
from vlmesh.llm_stage.settings import StageOptions
from vlmesh.llm_stage.weight_cache import WeightCache, folder, placement, sources
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.checkpoint import SINGLE_FILE
from vlmesh.models.files.header import read_header
from vlmesh.models.tensors.tensor_files import TensorFiles
from vlmesh.planning.pools import Pools
from vlmesh.v1.stage_pb2 import Step


class Loads:
    """Each as a new process would make it."""

    def __init__(self, model, cache_dir, caplog):
        self.model, self.cache_dir, self._caplog, self.placements = model, cache_dir, caplog, []

    def load(self, layers=None, quantization="int8", is_standby=False, size=1 << 30):
        checkpoint, model = open_model(str(self.model))
        layers = layers or range(model.decoder.num_layers)
        precision = BACKENDS["native"].precision(Wanted("auto", quantization))
        options = StageOptions(weight_cache_dir=str(self.cache_dir), weight_cache_size=size)
        weights, cache = StageWeights(checkpoint, model, layers), WeightCache.open(options, checkpoint, precision)
        place = cache and cache.place(weights, 1, is_standby)
        runner = Runner("native", BackendConfig(model.decoder, layers, 32, precision, 1, placement=place), weights)
        runner.allocate(Pools(2, 2, 2))
        if place:
            self.placements.append(place)
            place.loaded()
            if not is_standby:
                self.settle(runner)
        return runner

    def settle(self, runner):
        self._caplog.clear()
        runner.config.placement.settle()
        wait_for(lambda: "have settled" in self._caplog.text, "the weights to settle")

    def entry(self, name):
        (path,) = self.cache_dir.glob(f"*/{'?' * 16}.{name}.entry")
        return path


@pytest.fixture
def loads(tiny_text, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(host, "file_system", lambda _: "ext4")
    monkeypatch.setattr(placement, "_RECOVERY_S", 0)
    monkeypatch.setattr(folder, "_MOST_KEPT_FREE_BYTES", 0)
    loads = Loads(shutil.copytree(tiny_text, tmp_path / "model"), tmp_path / "cache", caplog)
    yield loads
    for each in loads.placements:
        each.close()


def result(runner):
    step = Step(chunks=[trial_chunk(runner.config, 9)], token_ids=range(9), positions=range(9))
    rows = np.random.default_rng(0).standard_normal((9, runner.row_size), np.float32)
    return runner.forward(step, rows).tobytes()


def forbid(monkeypatch, kind, name):
    monkeypatch.setattr(kind, name, lambda *_: pytest.fail(f"{name} was called"))


def change_in_secret(path, offset):
    """With the size and the time of modification as they were."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\x00\x00\x80\x3f" * 4)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "quantization"), [("mistral", None), ("qwen3.5-moe", "int4"), ("gemma4-e", "int8"), ("gemma4-moe", None)]
)
def test_packed_mapped_and_moved_weights_give_the_same_bits(loads, tmp_path, monkeypatch, name, quantization):
    loads.model = random_decoders.save(tmp_path / name, name, torch.bfloat16)
    expected = result(loads.load(None, quantization, size=0))
    assert not loads.cache_dir.exists()
    assert result(loads.load(None, quantization)) == expected
    forbid(monkeypatch, Kernels, "pack")
    forbid(monkeypatch, TensorFiles, "stored_bytes")
    assert result(loads.load(None, quantization)) == expected
    standby = loads.load(None, quantization, is_standby=True)
    assert 0.9 * standby.backend.weight_bytes < standby.config.placement.mapped_bytes
    assert result(standby) == expected
    loads.settle(standby)
    for path in loads.cache_dir.glob("*/*.entry"):
        path.write_bytes(b"")
    assert result(standby) == expected


@pytest.mark.parametrize(("name", "kind"), [("qwen3.5-moe", "gptq-act-order"), ("mistral", "nvfp4")])
def test_a_quantised_checkpoint_comes_back_with_its_scales_and_orders(loads, tmp_path, monkeypatch, name, kind):
    loads.model = quantised_copy(random_decoders.save(tmp_path / name, name, torch.bfloat16), tmp_path / kind, kind, 16)
    expected = result(loads.load())
    forbid(monkeypatch, Kernels, "pack_quantised")
    assert result(loads.load()) == result(loads.load(is_standby=True)) == expected


def test_the_same_bytes_in_another_format_are_packed_again(loads, tmp_path):
    loads.model = quantised_copy(loads.model, tmp_path / "gptq", "gptq", 32)
    before, config = result(loads.load()), json.loads((loads.model / "config.json").read_text())
    settings = config["quantization_config"] | {"checkpoint_format": "gptq_v2", "sym": False}
    tiny.edit_config(loads.model, quantization_config=settings)
    assert before != result(loads.load()) == result(loads.load(size=0))


def test_any_split_uses_what_a_standby_has_stored(loads, monkeypatch):
    splits = [range(1), range(1, 4), range(2, 3)]
    expected = [result(loads.load(layers, size=0)) for layers in splits]
    checksums = StageWeights(*open_model(str(loads.model)), range(1, 4)).checksums(1)
    assert all(loads.load(layers, is_standby=True).config.placement.mapped_bytes for layers in (range(2), range(2, 4)))
    forbid(monkeypatch, Kernels, "pack")
    assert [result(loads.load(layers)) for layers in splits] == expected
    assert loads.load(range(1, 4)).config.placement.checksums == checksums


def test_a_change_that_fingerprint_size_and_date_all_miss_is_seen(loads):
    padding = {"model.rotary_emb.inv_freq": torch.zeros(1 << 20)}  # a small file is sampled whole
    tiny.edit_tensors(loads.model, lambda tensors: tensors.update(padding))
    before, revision, path = result(loads.load()), open_model(str(loads.model))[0].revision, loads.model / SINGLE_FILE
    start, stride = read_header(path)["model.layers.2.mlp.down_proj.weight"].span.start, path.stat().st_size // 256
    change_in_secret(path, next(at for at in range(start, start + stride, 4) if 4096 <= at % stride < stride - 16))
    assert open_model(str(loads.model))[0].revision == revision
    assert result(loads.load()) == result(loads.load(size=0)) != before


def test_checksums_are_not_kept_where_dates_may_miss_a_change(loads, monkeypatch):
    monkeypatch.setattr(host, "file_system", lambda _: "nfs4")
    loads.load()
    assert loads.entry("head").exists()
    assert not list(loads.cache_dir.glob("*/*.sum.*"))


@pytest.mark.parametrize("is_standby", [False, True])
def test_weights_that_change_during_a_load_are_not_stored(loads, monkeypatch, is_standby):
    def change_and_pack(*arguments, pack=Kernels.pack):
        change_in_secret(loads.model / SINGLE_FILE, (loads.model / SINGLE_FILE).stat().st_size - 16)
        pack(*arguments)

    monkeypatch.setattr(Kernels, "pack", change_and_pack)
    with pytest.raises(RestartError, match="changed while"):
        loads.load(is_standby=is_standby)
    assert all(".sum." in path.name for path in loads.cache_dir.glob("*/*.entry"))


def test_other_kernels_pack_again(loads, monkeypatch):
    def rebuilt(self, num_threads, start=Kernels.__init__):
        start(self, num_threads)
        self.build = self.build[0], self.build[1] + 1

    loads.load()
    before = loads.entry("head").read_bytes()
    monkeypatch.setattr(Kernels, "__init__", rebuilt)
    loads.load()
    assert loads.entry("head").read_bytes() != before


def test_another_rule_for_rounding_packs_again(loads, monkeypatch, tmp_path):
    before, rules = result(loads.load(quantization="int4")), Path(importance.__file__)
    package = shutil.copytree(rules.parents[2], tmp_path / "package", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    assert sources._checksum_of_code(package) in sources._RECIPE
    (package / rules.relative_to(rules.parents[2])).write_text("_FLOOR = 1")
    monkeypatch.setattr(importance, "_FLOOR", 1)
    monkeypatch.setattr(sources, "_RECIPE", (sources._RECIPE[0], sources._checksum_of_code(package)))
    assert result(loads.load(quantization="int4")) != before


@pytest.mark.parametrize("is_standby", [False, True])
def test_a_damaged_layer_is_packed_again(loads, is_standby):
    expected, sound = result(loads.load()), loads.entry("layers.1").read_bytes()
    loads.entry("layers.1").write_bytes(b"\xff" * (len(sound) - 64) + sound[-64:])
    assert result(loads.load(is_standby=is_standby)) == expected
    assert loads.entry("layers.1").read_bytes() == sound


def test_a_standby_takes_over_though_the_cache_and_the_checkpoint_are_deleted(loads):
    expected, standby = result(loads.load()), loads.load(is_standby=True)
    shutil.rmtree(loads.cache_dir)
    shutil.rmtree(loads.model)
    assert result(standby) == expected
    loads.settle(standby)
    assert result(standby) == expected


def test_a_mapped_file_that_is_overwritten_decides_no_answer(loads):
    loads.load()
    standby = loads.load(is_standby=True)
    assert not standby.config.placement.failure()
    os.utime(loads.entry("layers.3"), ns=(0, 0))
    with pytest.raises(VlmeshError, match=r"layers\.3 were overwritten"):
        result(standby)


def test_damage_that_leaves_no_date_is_found_as_the_weights_move(loads):
    standby = loads.load(is_standby=True)
    change_in_secret(loads.entry("head"), 0)
    standby.config.placement.settle()
    wait_for(lambda: "head were damaged" in standby.config.placement.failure(), "the failure")


def test_a_standby_holds_in_memory_what_the_cache_cannot(loads):
    whole = loads.load(size=0)
    standby = loads.load(is_standby=True, size=whole.backend.weight_bytes // 2)
    assert 0 < standby.config.placement.mapped_bytes <= whole.backend.weight_bytes // 2
    assert result(standby) == result(whole)


def test_a_folder_in_memory_is_not_used_and_a_file_for_a_folder_stops_nothing(loads, monkeypatch, caplog):
    expected = result(loads.load(size=0))
    with monkeypatch.context() as patch:
        patch.setattr(host, "file_system", lambda _: "tmpfs")
        assert loads.load().config.placement is None
    assert "would take memory" in caplog.text
    loads.cache_dir.write_text("")
    assert result(loads.load()) == result(loads.load(is_standby=True)) == expected
