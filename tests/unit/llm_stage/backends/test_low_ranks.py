"""Rows of two adapters and of the base in one batch, against transformers on each one's merged weights."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest

from support import random_decoders, tiny
from support.adapters import merged_copy, random_adapter
from support.quantised import quantised_copy
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh import kernels
from vlmesh.common.errors import BadInputError, VlmeshError
from vlmesh.common.rpc import versions
from vlmesh.llm_stage.loader import Loader
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.v1.membership_pb2 import Assignment

NATIVE = pytest.param("native", marks=pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable()))
BOUNDS = {"torch": 1e-4, "native": 5e-3}  # native attention rounds
NAMES = ["all", "", "some", "all"]
SEQUENCES = [np.random.default_rng(length).integers(6, tiny.VOCAB_SIZE, length).tolist() for length in (9, 21, 14, 5)]


@dataclasses.dataclass
class Case:
    base: object
    modules: dict
    references: dict

    @classmethod
    def of(cls, folder, base, exact=None):
        """The second adapter has another rank, and leaves out a part of each product that has several."""
        every = random_adapter(folder / "all", base, 1, rank=5, head=True)
        some = random_adapter(folder / "some", base, 2, rank=18, only=r"v_proj|up_proj|in_proj_z|layers\.1\.")
        merged = {each.name: merged_copy(folder / f"with-{each.name}", exact or base, each) for each in (every, some)}
        references = {name: Reference(path) for name, path in (merged | {"": exact or base}).items()}
        return cls(base, {"all": str(every), "some": str(some)}, references)

    def stages(self, backend, counts=(4,), *more, **options):
        return Stages(self.base, [backend] * len(counts), counts, *more, lora_modules=self.modules, **options)

    def errors(self, stages, chunk_size=4, sequences=SEQUENCES, names=NAMES):
        expected = (self.references[name].logits(tokens) for name, tokens in zip(names, sequences, strict=True))
        return list(map(largest_error, stages.logits(sequences, chunk_size, adapters=names), expected))


@pytest.fixture(scope="module")
def dense(tiny_text, tmp_path_factory):
    return Case.of(tmp_path_factory.mktemp("adapters"), tiny_text)


@pytest.mark.parametrize("backend", ["torch", NATIVE])
def test_each_row_gets_its_own_adapter_on_two_stages(dense, backend):
    stages = dense.stages(backend, [1, 3])
    assert max(dense.errors(stages)) < BOUNDS[backend]
    long = [(tokens * 30)[:150] for tokens in SEQUENCES]  # either back end takes such a step in parts
    assert max(dense.errors(stages, 150, long)) < BOUNDS[backend]


@pytest.mark.parametrize("backend", ["torch", NATIVE])
def test_a_model_that_is_an_adapter_applies_it_to_rows_that_name_no_other(dense, backend):
    stages = Stages(dense.modules["all"], [backend], [4], lora_modules={"some": dense.modules["some"]})
    own = dataclasses.replace(dense, references={"": dense.references["all"], "some": dense.references["some"]})
    assert max(own.errors(stages, names=["", "some", "some", ""])) < BOUNDS[backend]


def test_offloaded_layers_keep_their_adapters(dense):
    assert max(dense.errors(dense.stages("torch", num_offloaded_layers=3))) < 1e-4


@pytest.mark.slow
def test_ranks_share_the_adapters(dense):
    with contextlib.closing(dense.stages("torch", devices=("cpu", "cpu"))) as stages:
        assert max(dense.errors(stages)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi4-mini", "qwen3.5-moe", "gemma4-e", "gemma4-moe"])
def test_fused_modules_and_other_kinds_of_layer(tmp_path, name):
    case = Case.of(tmp_path, random_decoders.save(tmp_path / "base", name))
    counts = [open_model(str(case.base))[1].decoder.num_layers]
    for backend in ["torch"] + ["native"] * (not kernels.unavailable()):
        assert max(case.errors(case.stages(backend, counts))) < BOUNDS[backend], backend


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "fp8-rows"])
def test_a_quantised_base(tiny_text, tmp_path, kind):
    base = quantised_copy(tiny_text, tmp_path / "base", kind, 32, exact=tmp_path / "exact")
    case = Case.of(tmp_path, base, tmp_path / "exact")
    assert max(case.errors(case.stages("torch"))) < 1e-4
    for backend in ["torch"] + ["native"] * (not kernels.unavailable()):
        stages = case.stages(backend, [4], "auto")
        unadapted = stages.logits(SEQUENCES[:1], 4)[0], case.references["all"].logits(SEQUENCES[0])
        assert max(case.errors(stages)) < 0.3 < 1.5 < largest_error(*unadapted), backend  # activations are rounded


def test_a_chunk_that_names_an_unknown_adapter_is_bad_input(dense):
    with pytest.raises(BadInputError, match="no adapter 'other'"):
        dense.stages("torch").logits(SEQUENCES[:2], 4, adapters=["all", "other"])


def loader_of(model, **flags):
    return Loader(StageSettings(device="cpu", dtype="float32", memory=4 << 30, **flags), *open_model(str(model)))


def test_a_stage_offers_its_named_adapters_and_passes_openvino_over(dense, tmp_path):
    copy = str(shutil.copytree(dense.modules["some"], tmp_path / "copy"))
    loader = loader_of(dense.modules["all"], backend="openvino", lora_modules=dense.modules | {"copy": copy})
    offer = loader.offer()
    assert offer.adapters.keys() == {"all", "some", "copy"} and versions.ADAPTERS in offer.features
    assert offer.adapters["all"] != offer.adapters["some"] == offer.adapters["copy"]
    assert (offer.backend, loader.setup.note) == ("torch", "openvino has no adapters")
    assert loader_of(dense.modules["all"]).setup.backend == "torch"
    with pytest.raises(VlmeshError, match="the adapter lost"):
        loader_of(dense.base, lora_modules={"lost": str(tmp_path / "lost")})


@pytest.mark.parametrize("layers", [{"end": 1}, {"first": 1, "end": 4}])
def test_the_plan_counts_what_a_stage_holds_of_its_adapters(dense, layers):
    workload = {"max_step_tokens": 64, "max_num_seqs": 1, "context": 64}
    assignment = Assignment(layers=layers, block_size=32, max_model_len=64, max_num_blocks=4, workload=workload)
    loaders = [loader_of(dense.base, backend="torch", lora_modules=modules) for modules in (dense.modules, {})]
    held, without = (loader.load(assignment).weight_bytes for loader in loaders)
    planned, bare = (loader.footprint(assignment) for loader in loaders)
    assert planned.fixed_bytes - bare.fixed_bytes == planned.weight_bytes - bare.weight_bytes == held - without > 0
