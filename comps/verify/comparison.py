"""Walks through our model beside a reference's trace."""

import gc
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ..common import host
from ..common.errors import VlmeshError
from ..common.rpc.tensors import Array
from ..llm_stage.weights import StageWeights
from ..models import open_model
from ..models.checkpoint import Checkpoint
from .differences import Difference
from .perturb import equal_pair, perturb
from .segment import Segment, segments, whole_step
from .settings import DEFAULT_PROMPT, VerifySettings
from .trace import EMBEDDING, FINAL_NORM, IMAGE, LOGITS, PIXELS, Prompt, Trace, part_name, read_recording
from .window import lengthen, served_window

RECORDING = "expected.safetensors"


class Section(NamedTuple):
    """A layer, or what comes before or after the layers, with its parts in the order of computing."""

    name: str
    differences: list[Difference]


class Comparison:
    """Checks the weights as a stage would, and gets the trace. The reference's weights are gone before ours load."""

    def __init__(self, settings: VerifySettings) -> None:
        self._settings = settings
        self._threads = settings.threads or host.default_threads()
        self._checkpoint, self._model = open_model(settings.model, settings.revision)
        if settings.image and not self._model.vision:
            raise VlmeshError("--image was given, but this model takes no images")
        self._image: Array | None = None
        self.end_to_end: Difference | None = None
        """Once `sections` has ended: the logits when each layer takes our own output of the one before."""

        self.notes: list[str] = []
        self.blind_spots: list[str] = []
        """Why agreement would not show that the port is right."""

        recording = self._recording()
        self.prompt, self.trace = self._read(recording) if recording else self._compute()
        spec = self._model.decoder
        if pair := equal_pair(StageWeights(self._checkpoint, self._model, range(spec.num_layers)), self._model):
            self.blind_spots.append(
                f"{pair[0]} and {pair[1]} are equal, so a mix-up of them cannot show; "
                "compare a checkpoint whose norms and biases all differ"
            )
        if len(self.prompt.token_ids) <= spec.default_context < spec.max_positions:
            self.notes.append(
                f"It takes the short rope factors, as the default context of {spec.default_context} does. "
                "A longer prompt compares the long ones."
            )

    def sections(self) -> Iterator[Section]:
        """A segment gets the reference's input where the trace has it, so its error is its own."""
        spec, image, length = self._model.decoder, self._image, len(self.prompt.token_ids)
        if self.prompt.tiles is not None and image is not None:
            if not spec.cross_layers and len(image) != (due := len(self.prompt.image_positions)):
                raise VlmeshError(f"our tower gives {len(image)} rows for the prompt's {due} places")
            pixels = self.prompt.tiles.reshape(len(self.prompt.tiles), -1)
            yield self._section("vision", {PIXELS: pixels, IMAGE: image[:, : spec.hidden_size]})
        step, rows = whole_step(spec, self.prompt, 0 if image is None else len(image)), np.empty(0)
        for layers in segments(spec):
            segment = Segment(self._checkpoint, self._model, layers, step, self._settings.backend, self._threads)
            if layers.start == 0:
                rows = segment.embed(image)
                yield self._section("input", {EMBEDDING: rows[:length, : spec.hidden_size]})
            given = self._with_references_input(rows, layers.start)
            parts, rows = segment.run(rows)
            if given is not None:
                parts, _ = segment.run(given)
            del segment  # before the next one loads
            for number in layers:
                yield self._section(f"layer {number}", parts[number], number)
        # Where the trace ends before the last layer's output, the logits answer for that layer too.
        yield self._section("head", {name: parts[spec.num_layers - 1][name] for name in (FINAL_NORM, LOGITS)})
        self.end_to_end = Difference.of(LOGITS, rows, self.trace.tensors[LOGITS])

    def _with_references_input(self, rows: Array, layer: int) -> Array | None:
        """What the rows carry besides their hidden states stays ours. The states of an image follow them."""
        if (theirs := self.trace.layer_input(layer)) is None:
            return None
        given, (length, width) = rows.copy(), theirs.shape
        given[:length, :width] = theirs
        if len(rows) > length and (states := self.trace.tensors[IMAGE]).shape == rows[length:].shape:
            given[length:] = states
        return given

    def _section(self, name: str, ours: dict[str, Array], layer: int | None = None) -> Section:
        theirs = {part: self.trace.tensors.get(part if layer is None else part_name(layer, part)) for part in ours}
        return Section(name, [Difference.of(part, ours[part], t) for part, t in theirs.items() if t is not None])

    def _recording(self) -> Path | None:
        settings, beside = self._settings, self._checkpoint.parts[0].folder / RECORDING
        own_prompt = settings.prompt or settings.token_ids or settings.image
        if settings.reference is None:
            return beside if beside.exists() and not own_prompt else None
        path = Path(settings.reference).expanduser()
        if not path.is_file() and path.suffix != ".safetensors":
            return None
        if own_prompt:
            raise VlmeshError("recorded tensors bring their own prompt; leave out --prompt, --token-ids and --image")
        return path

    def _read(self, path: Path) -> tuple[Prompt, Trace]:
        prompt, trace = read_recording(path, self._model.decoder)
        self._check(prompt)
        config = self._checkpoint.json("config.json")
        window = served_window(config.get("text_config") or config.get("llm_config") or config, self._model.decoder)
        if window and len(prompt.token_ids) <= window:
            self.blind_spots.append(
                f"config.json has a window of {window} tokens, which our context passes and the recorded prompt "
                "does not; record a longer prompt"
            )
        if prompt.tiles is not None:
            self._encode(prompt, None)
        return prompt, trace

    def _compute(self) -> tuple[Prompt, Trace]:
        from . import prompts, reference  # transformers takes seconds to import

        settings, vision = self._settings, self._model.vision
        theirs = Checkpoint.open(settings.reference) if settings.reference else self._checkpoint
        reference.check_runnable(theirs)
        picture = prompts.open_picture(settings.image) if vision and not settings.token_ids else None
        if settings.token_ids:
            prompt = Prompt([int(token) for token in settings.token_ids.split(",")])
        else:
            layout = vision.layout(*picture.size, None) if vision and picture else None
            prompt = prompts.render(self._checkpoint, self._model, settings.prompt or DEFAULT_PROMPT, layout)
        self._check(prompt)
        if window := served_window(reference.decoder_config(theirs), self._model.decoder):
            lengthen(prompt, window, self._model.decoder, theirs.json("config.json"))
            self.notes.append(f"It goes past the reference's window of {window}, since our context does.")
        if theirs.folder.samefile(self._checkpoint.folder) and theirs.revision == self._checkpoint.revision:
            scratch = tempfile.mkdtemp(prefix="vlmesh-verify-")
            weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
            theirs, count = perturb(theirs, Path(scratch))
            self._checkpoint = theirs
            if count:
                self.notes.append(f"{count} constant or repeated tensors have noise added, on both sides.")
        if picture:
            self._encode(prompt, picture)
        trace = reference.run_transformers(theirs, self._model.decoder, prompt, picture)
        gc.collect()  # the model has reference cycles
        return prompt, trace

    def _check(self, prompt: Prompt) -> None:
        spec = self._model.decoder
        if not 0 < len(prompt.token_ids) <= spec.max_positions:
            raise VlmeshError(f"the prompt has {len(prompt.token_ids)} tokens; 1 to {spec.max_positions} are served")
        if outside := [token for token in prompt.token_ids if not 0 <= token < spec.num_embeddings]:
            raise VlmeshError(f"token id {outside[0]} is outside the vocabulary of {spec.num_embeddings}")
        StageWeights(self._checkpoint, self._model, range(spec.num_layers))

    def _encode(self, prompt: Prompt, picture: Image | None) -> None:
        """Without a picture the prompt has its tiles already."""
        from ..vision_encoder.towers import load_tower
        from ..vision_encoder.towers.pixels import normalize, split, to_levels

        if (vision := self._model.vision) is None:
            raise VlmeshError("the recorded prompt has an image, but this model takes none")
        tower = load_tower(self._checkpoint, vision, "float32", self._threads)
        if picture:
            layout = vision.layout(*picture.size, None)
            pieces = tower.cut(picture, layout)
            # A piece that holds the whole grid is compared tile by tile.
            is_whole = len(pieces) < layout.num_tiles
            tiles = split(pieces[0], len(pieces[0]) // layout.rows) if is_whole else np.stack(pieces)
            prompt.tiles = normalize(tiles, vision.pixel_scale)
        else:
            assert prompt.tiles is not None
            pieces = list(to_levels(prompt.tiles, vision.pixel_scale))
        try:
            self._image = np.concatenate(tower.encode(pieces))
        except (RuntimeError, ValueError) as error:
            raise VlmeshError(f"our tower cannot encode tiles of shape {list(prompt.tiles.shape)}: {error}") from None
