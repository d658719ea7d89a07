"""Runs a prompt through transformers, at float32. Code that a checkpoint ships is never run."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL.Image import Image

from ..common.errors import VlmeshError, one_line
from ..common.rpc.tensors import Array
from ..models.checkpoint import Checkpoint
from ..models.config import Json
from ..models.quantisation.settings import read_quantisation
from ..models.spec import DecoderSpec
from .hooks import ATTENTION, Recorder
from .image_inputs import image_inputs, tiles_of
from .meta import follow_meta
from .trace import EMBEDDING, IMAGE, LOGITS, MAX_LOGIT_ROWS, OUTPUT, PIXELS, Prompt, Trace, part_name

_INSTEAD = "give --reference a file of recorded tensors, or the same model in transformers' format"
_IMAGE_PARTS = ("k", "v", "k_norm")
_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def check_runnable(checkpoint: Checkpoint) -> None:
    model_type = checkpoint.json("config.json").get("model_type")
    if checkpoint.is_ir or str(model_type) not in transformers.CONFIG_MAPPING:
        what = "an OpenVINO IR" if checkpoint.is_ir else f"model type {model_type!r}"
        raise VlmeshError(f"transformers cannot run {what}; {_INSTEAD} (see docs/adding-a-model.md)")
    if quantisation := read_quantisation(checkpoint.folder):
        raise VlmeshError(
            f"transformers is no exact reference for {quantisation.method} weights, since it needs the format's own "
            "kernels, which round; verify the original checkpoint, or give --reference a dequantised copy of this one"
        )
    if checkpoint.adapter and not importlib.util.find_spec("peft"):
        raise VlmeshError(f"{checkpoint.name} is an adapter, and transformers needs `pip install peft` to run one")


def decoder_config(checkpoint: Checkpoint) -> Json:
    """With transformers' defaults filled in."""
    with _library_errors(checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_LOCAL)
        values: Json = config.get_text_config().to_dict()
    return values


def run_transformers(checkpoint: Checkpoint, spec: DecoderSpec, prompt: Prompt, picture: Image | None) -> Trace:
    """The picture is tiled by transformers' own processor; the token ids are ours."""
    for shard in checkpoint.shards():
        checkpoint.fetch(shard)
    with _library_errors(checkpoint):
        tensors = _run(checkpoint, spec, prompt, picture)
    return Trace(f"{checkpoint.name} in transformers {transformers.__version__}", tensors)


@contextlib.contextmanager
def _library_errors(checkpoint: Checkpoint) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except VlmeshError:
        raise
    except Exception as error:  # the library raises every kind
        raise VlmeshError(f"transformers failed on {checkpoint.name}: {one_line(error)[:400]}") from error


def _load(checkpoint: Checkpoint) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_LOCAL)
    has_vision = hasattr(config, "vision_config")
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    options = _LOCAL | {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": ATTENTION}
    model, report = kind.from_pretrained(checkpoint.folder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise VlmeshError(f"transformers finds no {missing[0]} in {checkpoint.name}; {_INSTEAD}")
    if checkpoint.adapter and not hasattr(model, "peft_config"):  # one beside the weights has come with them
        model.load_adapter(str(checkpoint.adapter.location.folder))
    if config.model_type == "mllama":
        follow_meta(model)
    return model.eval()


def _run(checkpoint: Checkpoint, spec: DecoderSpec, prompt: Prompt, picture: Image | None) -> dict[str, Array]:
    model = _load(checkpoint)
    layers = next(module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    if len(layers) != spec.num_layers:
        raise VlmeshError(f"the reference has {len(layers)} layers, and our decoder {spec.num_layers}")
    recorder = Recorder(model, layers)
    images = {} if picture is None else image_inputs(checkpoint, model, prompt, picture)
    last_rows = torch.arange(len(prompt.token_ids))[-MAX_LOGIT_ROWS:]  # told a count, Gemma 4 drops the others early
    with torch.inference_mode():
        output = model(torch.tensor([prompt.token_ids]), **images, use_cache=False, logits_to_keep=last_rows)
    tensors = recorder.tensors | {LOGITS: output.logits[0].numpy()}
    if images:
        tiles = tiles_of(images, model.config.vision_config)
        if spec.cross_layers:
            num_tiles = int(images["aspect_ratio_mask"].sum())
            _drop_padding(tensors, spec, prompt.image_positions[0], len(tensors[IMAGE]) // len(tiles) * num_tiles)
            tiles = tiles[:num_tiles]
        else:
            tensors[IMAGE] = tensors[EMBEDDING][prompt.image_positions]
        tensors[PIXELS] = tiles.flatten(1).float().numpy()
    return tensors


def _drop_padding(tensors: dict[str, Array], spec: DecoderSpec, first_seeing: int, num_image_rows: int) -> None:
    """Our cross-attention computes neither the empty tile slots nor the rows before the image."""
    tensors[IMAGE] = tensors[IMAGE][:num_image_rows]
    for prefix in (part_name(layer, "") for layer in spec.cross_layers):
        for name in [name for name in tensors if name.startswith(prefix) and name != prefix + OUTPUT]:
            of_image = name.removeprefix(prefix) in _IMAGE_PARTS
            tensors[name] = tensors[name][:num_image_rows] if of_image else tensors[name][first_seeing:]
