"""Llama-3.2-Vision in one process: its tiling, its tower, its prompts and its cross-attention on logits."""

import contextlib
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers.models.mllama.image_processing_pil_mllama import get_optimal_tiled_canvas

from support import mllama, tiny
from support.adapters import merged_copy, random_adapter
from support.pictures import noise, user
from support.quantised import quantised_copy
from support.stages import BLOCK, Stages, largest_error
from vlmesh.common.errors import BadInputError, VlmeshError
from vlmesh.llm_stage.sampling.logits import HostLogits
from vlmesh.llm_stage.sampling.sampler import Sampler
from vlmesh.models import open_model
from vlmesh.models.families.mllama import MllamaVision
from vlmesh.planning.footprint import EXTRA_LOGIT_ROWS
from vlmesh.scheduler.core.batcher import Batcher
from vlmesh.scheduler.core.counters import Counters
from vlmesh.scheduler.core.images import Prefetch
from vlmesh.scheduler.core.limits import Limits
from vlmesh.scheduler.core.memory.labels import Labels
from vlmesh.scheduler.runtime.image_spans import ImageForm
from vlmesh.scheduler.runtime.messages import to_chunk_results, to_step
from vlmesh.scheduler.runtime.requests import to_sequence
from vlmesh.tokenizer.prompts import Prompts
from vlmesh.v1.membership_pb2 import Model
from vlmesh.v1.scheduler_pb2 import GenerateRequest
from vlmesh.v1.stage_pb2 import Step
from vlmesh.v1.tokenizer_pb2 import RenderRequest
from vlmesh.vision_encoder.towers import load_tower

ONE_TILE, FOUR_TILES, TWO_TILES = noise(25, 28, 1), noise(70, 60, 2), noise(26, 50, 3)
CHATS = {
    "text": ["tell a long story about the quick brown fox"],
    "apart": ["look at", ONE_TILE, "and then at", FOUR_TILES, "what is in this picture"],
    "adjacent": [FOUR_TILES, TWO_TILES, FOUR_TILES, "what is this"],
    "one": [ONE_TILE, "what is this"],
    "other": [noise(25, 28, 4), "what is this"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mllama.checkpoint(tmp_path_factory.mktemp("tiny-mllama"))


@pytest.fixture(scope="module")
def reference(folder):
    return mllama.MetaReference(folder)


def encode(folder, pictures, max_tiles=None, device="cpu"):
    checkpoint, model = open_model(str(folder))
    tower = load_tower(checkpoint, model.vision, "float32", 2, device)
    pieces = (tower.cut(picture, model.vision.layout(*picture.size, max_tiles)) for picture in pictures)
    return [np.concatenate(tower.encode(image)) for image in pieces]


class Chat:
    """Its tokens and the images that each sees are transformers'; the images' states are ours."""

    def __init__(self, folder, reference, parts):
        inputs = reference.inputs([user(*parts)])
        pictures = [part for part in parts if not isinstance(part, str)]
        keys = [str(id(picture)) for picture in pictures]
        self.tokens = inputs["input_ids"][0].tolist()
        self.states = dict(zip(keys, encode(folder, pictures), strict=True))
        mask = inputs["cross_attention_mask"][0].any(dim=-1).tolist() if pictures else [[]] * len(self.tokens)
        self.seen = [tuple(itertools.compress(keys, row)) for row in mask]
        with torch.inference_mode():
            self.expected = reference.model(**inputs).logits[0].numpy()


@pytest.fixture(scope="module")
def chats(folder, reference):
    return {name: Chat(folder, reference, parts) for name, parts in CHATS.items()}


def run(stages, step, states):
    hidden = stages.runners[0].embed(step, states)
    for runner in stages.runners:
        hidden = runner.forward(step, hidden).copy()
    return hidden


def logits(stages, chats, chunk_size, adapters=()):
    """Runs the chats together. An image is sent when a row first sees it, and held while rows do."""
    states = {key: rows for chat in chats for key, rows in chat.states.items()}
    results, held = [{} for _ in chats], set()
    for start in range(0, max(len(chat.tokens) for chat in chats), chunk_size):
        step, slots = Step(), []
        for index, chat in enumerate(chats):
            if (end := min(start + chunk_size, len(chat.tokens))) <= start:
                continue
            row = len(step.token_ids)
            for keys, group in itertools.groupby(chat.seen[start:end]):
                count = len(list(group))
                if keys:
                    step.views.add(step_row=row, num_rows=count, keys=keys)
                row += count
            blocks = range(4 * index, 4 * index - (-end // BLOCK))
            step.chunks.add(num_past=start, num_tokens=end - start, block_ids=blocks, sampling={})
            step.chunks[-1].adapter = adapters[index] if adapters else ""
            step.token_ids.extend(chat.tokens[start:end])
            step.positions.extend(range(start, end))
            slots.append((results[index], end - 1))
        seen = {key for view in step.views for key in view.keys}
        for key in sorted(seen - held):
            step.new_images.add(key=key, num_rows=len(states[key]))
        step.held_images.extend(held := seen)
        for (result, position), row in zip(slots, run(stages, step, states), strict=True):
            result[position] = row
    return results


def error(stages, chats, chunk_size):
    chats = list(chats.values())
    return max(map(largest_error, logits(stages, chats, chunk_size), (chat.expected for chat in chats)))


@pytest.mark.parametrize("counts", [[5], [1, 4], [2, 3], [3, 2], [4, 1], [1] * 5])
@pytest.mark.parametrize("chunk_size", [2, 13])
def test_every_cut_equals_transformers(folder, chats, counts, chunk_size):
    assert error(Stages(folder, ["torch"] * len(counts), counts), chats, chunk_size) < 1e-4


def test_images_reach_a_cross_layer_on_the_second_stage(tmp_path):
    folder = mllama.checkpoint(tmp_path, cross_layers=[2], num_layers=4)
    reference, stages = mllama.MetaReference(folder), Stages(folder, ["torch"] * 2, [2, 2])
    pair = [Chat(folder, reference, CHATS[name]) for name in ("one", "other")]
    one, other = (logits(stages, [chat], 100)[0] for chat in pair)
    assert max(largest_error(one, pair[0].expected), largest_error(other, pair[1].expected)) < 1e-4
    assert pair[0].tokens == pair[1].tokens and largest_error(one, other) > 0.05


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("num_offloaded", [0, 3, 5])
def test_cross_layers_on_a_device_and_offloaded(folder, chats, device, num_offloaded):
    stages = Stages(folder, ["torch"], [5], devices=(device,), num_offloaded_layers=num_offloaded)
    assert error(stages, chats, 7) < 1e-4


def test_quantised_cross_layers_equal_their_dequantised_twin(folder, tmp_path):
    packed = quantised_copy(folder, tmp_path / "packed", "awq", 16, exact=tmp_path / "exact")
    chat = Chat(folder, mllama.MetaReference(tmp_path / "exact"), CHATS["apart"])
    assert error(Stages(packed, ["torch"] * 2, [2, 3]), {"apart": chat}, 7) < 1e-4


def test_rounding_to_int8_costs_about_as_much_as_a_checkpoint_in_8_bits(folder, chats, tmp_path):
    stored = error(Stages(quantised_copy(folder, tmp_path / "packed", "w8a16"), ["torch"], [5]), chats, 7)
    ours = error(Stages(folder, ["torch"], [5], quantization="int8"), chats, 7)
    assert stored / 2 < ours < 2 * stored


def test_an_adapter_applies_to_the_rows_that_see_images(folder, chats, tmp_path):
    adapter = random_adapter(tmp_path / "adapter", folder, only=r"^(?!.*cross_attn\.[kv])")
    merged = mllama.MetaReference(merged_copy(tmp_path / "merged", folder, adapter))
    mixed = [chats["text"], Chat(folder, merged, CHATS["apart"]), chats["one"]]
    ours = logits(Stages(folder, ["torch"], [5], lora_modules={"a": str(adapter)}), mixed, 7, ["", "a", ""])
    assert max(map(largest_error, ours, (chat.expected for chat in mixed))) < 1e-4


def test_an_adapter_of_the_images_keys_and_values_serves_only_as_the_model(folder, tmp_path):
    adapter = random_adapter(tmp_path / "adapter", folder, only=r"cross_attn\.[kv]")
    merged = mllama.MetaReference(merged_copy(tmp_path / "merged", folder, adapter))
    assert error(Stages(adapter, ["torch"], [5]), {"one": Chat(folder, merged, CHATS["one"])}, 7) < 1e-4
    for model, named in ((folder, adapter), (adapter, random_adapter(tmp_path / "other", folder, only="mlp"))):
        with pytest.raises(VlmeshError, match=r"keys or values of images \(.*cross_attn"):
            Stages(model, ["torch"], [5], lora_modules={"a": str(named)})


def test_ranks_share_cross_layers_and_outlive_a_step_whose_image_is_missing(folder, chats):
    step = Step(token_ids=[5], positions=[0], held_images=["lost"], views=[{"num_rows": 1, "keys": ["lost"]}])
    step.chunks.add(num_tokens=1, block_ids=[0])
    with contextlib.closing(Stages(folder, ["torch"], [5], devices=("cpu", "cpu"))) as stages:
        with pytest.raises(BadInputError, match="image lost have not reached"):
            run(stages, step, {})
        assert error(stages, chats, 7) < 1e-4


def test_a_stage_holds_only_its_own_layers_of_the_images_that_are_held(folder, chats):
    stages = Stages(folder, ["torch"] * 3, [1, 1, 3])
    backends, row_bytes = [runner.backend for runner in stages.runners], 2 * 2 * 16 * 4

    def image_bytes():
        held = [backend.images._images.values() for backend in backends]
        return [sum(tensor.nbytes for layers in images for tensor in layers.values()) for images in held]

    assert [backend.unit_bytes.blocks for backend in backends] == [n * BLOCK * row_bytes for n in (1, 0, 2)]
    logits(stages, [chats["apart"]], 2)
    assert image_bytes() == [n * 4 * 5 * row_bytes for n in (0, 1, 1)]
    logits(stages, [chats["text"]], 100)
    assert image_bytes() == [0, 0, 0]


@pytest.mark.parametrize(
    ("num_blocks", "image_rows"), [(40, 200), (5, 200), (40, 30)], ids=["roomy", "blocks", "images"]
)
def test_answers_equal_transformers_when_blocks_or_images_lack_room(folder, reference, chats, num_blocks, image_rows):
    """Four steps are in flight, with guesses, and each step is computed only when its result is due."""
    stages, length = Stages(folder, ["torch"] * 3, [1, 2, 2], num_blocks=num_blocks), 45
    batcher = Batcher(
        Limits(num_blocks, BLOCK, 8, 5, 4, image_rows, True, 3, EXTRA_LOGIT_ROWS, 0, 1, 1), 1, Counters(), Labels()
    )
    states = {key: rows for chat in chats.values() for key, rows in chat.states.items()}
    sequences = []
    for number, (name, chat) in enumerate(chats.items()):
        request = GenerateRequest(prompt_ids=chat.tokens, max_tokens=length)
        places = [place for place, token in enumerate(chat.tokens) if token == stages.runners[0].config.spec.vocab_size]
        for place, key in zip(places, (str(id(p)) for p in CHATS[name] if not isinstance(p, str)), strict=True):
            request.images.add(key=key, encoder="e", runs=[{"start": place, "length": 1}], num_rows=len(states[key]))
        model = Model(vocab_size=max(chat.tokens) + 1, max_model_len=160)
        sequences.append(to_sequence(number, request, model, frozenset(), ImageForm(image_rows)))
        batcher.add(sequences[-1])
    sent = []
    while batcher.running or batcher.waiting:
        for order in batcher.schedule():
            if isinstance(order, Prefetch):
                batcher.image_fetched(batcher.epoch, order.ticket, "")
        if batcher.in_flight:
            step = to_step(batcher.epoch, batcher.in_flight[0])
            sent += [image.key for image in step.new_images]
            assert sum(len(states[key]) for key in step.held_images) <= image_rows
            result = Sampler(None).sample(step, HostLogits(run(stages, step, states)))
            batcher.step_finished(batcher.epoch, step.number, list(result.token_ids), "", to_chunk_results(result), 1)
    for sequence, parts in zip(sequences, CHATS.values(), strict=True):
        assert sequence.tokens[-length:] == reference.chat([user(*parts)], length)
    assert (batcher.counters.preemptions > 0) == (num_blocks == 5)
    if (num_blocks, image_rows) == (40, 200):
        assert sorted(sent) == sorted(states)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_the_tower_equals_transformers_on_every_grid(folder, reference, device):
    sizes = [(20, 20), (50, 25), (80, 25), (200, 3), (25, 50), (90, 80), (25, 80), (1, 300)]
    pictures = [noise(*size) for size in sizes]
    images = reference.processor.image_processor([pictures], input_data_format="channels_last", return_tensors="pt")
    assert images["aspect_ratio_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]
    (counts,) = images.pop("num_tiles")
    with torch.inference_mode():
        model = reference.model.model
        expected = model.multi_modal_projector(model.vision_model(**images).last_hidden_state)[0]
    for ours, slots, count in zip(encode(folder, pictures, device=device), expected, counts, strict=True):
        np.testing.assert_allclose(ours, slots[:count].flatten(0, 1), atol=1e-4)


def test_a_tile_limit_gives_the_states_of_the_picture_at_that_size(folder):
    (ours,) = encode(folder, [FOUR_TILES], max_tiles=1)
    (expected,) = encode(folder, [FOUR_TILES.resize((28, 24), resample=2)])
    np.testing.assert_array_equal(ours, expected)


SIDES = st.integers(1, 3000) | st.sampled_from([560, 1120, 1680, 2240])


@given(SIDES, SIDES, st.sampled_from([None, 1, 2, 3, 4, 5]))
def test_tiling_is_the_publishers(width, height, max_tiles):
    layout = MllamaVision(560, 4, 1601).layout(width, height, max_tiles)
    canvas = get_optimal_tiled_canvas(height, width, min(max_tiles or 4, 4), 560)
    assert (560 * (layout.rows or 1), 560 * (layout.columns or 1)) == canvas
    assert layout.num_tokens == 1601 * layout.num_tiles == 1601 * canvas[0] * canvas[1] // 560**2


def test_prompts_are_the_publishers_with_one_token_for_an_image(folder, reference):
    checkpoint, model = open_model(str(folder))

    def render(*turns):
        request = RenderRequest(add_generation_prompt=True)
        for role, parts in turns:
            layouts = ({"text": p} if isinstance(p, str) else {"image": model.vision.layout(*p.size, 4)} for p in parts)
            request.messages.add(role=role, parts=layouts)
        return Prompts(checkpoint, model).render(request)

    def expected(*messages):
        return reference.inputs(messages)["input_ids"][0].tolist()

    prompt = render(("user", CHATS["adjacent"]))
    assert prompt.token_ids == expected(user(*CHATS["adjacent"]))
    first = list(prompt.token_ids).index(model.decoder.vocab_size)
    spans = [[(run.start - first, run.length) for run in span.runs] for span in prompt.images]
    assert spans == [[(0, 1)], [(1, 1)], [(2, 1)]]
    system = {"role": "system", "content": "be quick"}
    assert render(("system", ["be quick"]), ("user", ["hi"])).token_ids == expected(system, user("hi"))
    assert model.decoder.vocab_size not in render(("user", ["<|image|>"])).token_ids
    with pytest.raises(BadInputError, match="no images after a system message"):
        render(("system", ["be quick"]), ("user", [ONE_TILE]))


def test_the_towers_size_is_known_from_the_config(folder):
    vision = open_model(str(folder))[1].vision
    tensors = load_file(folder / "model.safetensors")
    assert vision.num_parameters == sum(t.numel() for n, t in tensors.items() if n.startswith(vision.tensor_prefixes))


def test_a_config_of_defaults_is_the_11b_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mllama", "vision_config": {"image_size": 560}}))
    model = open_model(str(tmp_path))[1]
    spec = model.decoder
    assert (spec.num_embeddings, spec.vocab_size, spec.max_image_rows, spec.rope.theta) == (128264, 128256, 6404, 5e5)
    assert spec.cross_layers == (3, 8, 13, 18, 23, 28, 33, 38)
    assert model.stored_names("layers.13.mlp_gate.weight")[0] == "language_model.model.layers.13.cross_attn_mlp_gate"
    total = sum(np.prod(shape) for _, shape in spec.tensors(range(40))) + model.vision.num_parameters
    assert round(total / 1e7) == 1067


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("text_config", {"cross_attention_layers": [1, 5]}, "cross_attention_layers must name some of the 5 layers"),
        ("vision_config", {"image_size": 56}, "tiles of 28x28, but config.json's tower takes 4 of 56"),
        ("vision_config", {"supported_aspect_ratios": [[1, 1]]}, r"supported_aspect_ratios lacks \[1, 2\]"),
        ("vision_config", {"intermediate_layers_indices": [1, 4]}, "has 4, of 4 layers"),
        ("vision_config", {"vision_output_dim": 32}, "the tower gives 48"),
    ],
)
def test_a_config_that_would_fail_at_the_first_image_is_refused(folder, tmp_path, section, change, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny.edit_config(tmp_path, **{section: json.loads((folder / "config.json").read_text())[section] | change})
    with pytest.raises(VlmeshError, match=message):
        open_model(str(tmp_path))
