"""The shortest stage that the model allows, which is mostly one layer. It runs a whole prompt in one step."""

import itertools
from collections import defaultdict

from ..common.rpc.tensors import Array
from ..llm_stage.backend_info import BACKENDS
from ..llm_stage.backends.base import BackendConfig
from ..llm_stage.backends.torch.decoder import Decoder
from ..llm_stage.precision import Wanted
from ..llm_stage.runner import Runner
from ..llm_stage.weights import StageWeights
from ..models.adapters.served import open_adapters
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..models.spec import DecoderSpec
from ..planning.pools import BLOCK_SIZE, Pools
from ..scheduler.core.positions import Grid, Positions
from ..v1.stage_pb2 import Step
from .trace import FINAL_NORM, LOGITS, MAX_LOGIT_ROWS, OUTPUT, Prompt

IMAGE_KEY = "image"


def segments(spec: DecoderSpec) -> list[range]:
    cuts = [layer for layer in range(1, spec.num_layers) if not spec.why_no_cut(layer)]
    return [range(*ends) for ends in itertools.pairwise([0, *cuts, spec.num_layers])]


def whole_step(spec: DecoderSpec, prompt: Prompt, num_image_rows: int) -> Step:
    """It asks for the logits and the final states of the prompt's last rows, as a step with guesses does."""
    length = len(prompt.token_ids)
    blocks, num_last = range(-(-length // BLOCK_SIZE)), min(length, MAX_LOGIT_ROWS)
    step = Step(token_ids=prompt.token_ids, positions=range(length))
    chunk = step.chunks.add(num_tokens=length, block_ids=blocks, window_block_ids=blocks, sampling={})
    chunk.num_guesses, chunk.num_pooled = num_last - 1, num_last
    if not num_image_rows:
        return step
    if spec.cross_layers:
        first = prompt.image_positions[0]
        step.new_images.add(key=IMAGE_KEY, num_rows=num_image_rows)
        step.views.add(step_row=first, num_rows=length - first, keys=[IMAGE_KEY])
        return step
    if prompt.grid_columns:
        run = range(prompt.image_positions[0], prompt.image_positions[-1] + 1)
        axes = zip(*Positions([(run, Grid(prompt.grid_columns))]).between(0, length), strict=True)
        step.positions[:], step.heights[:], step.widths[:] = axes
    for _, pairs in itertools.groupby(enumerate(prompt.image_positions), lambda pair: pair[1] - pair[0]):
        (row, start), *rest = pairs
        step.images.add(key=IMAGE_KEY, image_row=row, step_row=start, num_rows=1 + len(rest))
        if spec.has_two_way_images:
            chunk.two_way.add(start=start, length=1 + len(rest))
    return step


class Segment:
    def __init__(
        self, checkpoint: Checkpoint, model: Model, layers: range, step: Step, backend: str, num_threads: int
    ) -> None:
        spec, precision = model.decoder.for_context(len(step.token_ids)), BACKENDS[backend].precision(Wanted("float32"))
        adapters, _ = open_adapters({}, checkpoint, model)
        config = BackendConfig(spec, layers, BLOCK_SIZE, precision, num_threads, adapters=adapters)
        self._step, self._runner = step, Runner(backend, config, StageWeights(checkpoint, model, layers))
        num_blocks = len(step.chunks[0].block_ids)
        self._runner.allocate(Pools(num_blocks, num_blocks, 1))

    def embed(self, image: Array | None) -> Array:
        return self._runner.embed(self._step, {} if image is None else {IMAGE_KEY: image}).astype("float32")

    def run(self, rows: Array) -> tuple[dict[int, dict[str, Array]], Array]:
        """By layer, the parts that the back end shows, in the order of computing. Then the next segment's input."""
        runner, parts = self._runner, defaultdict[int, dict[str, Array]](dict)
        if isinstance(runner.backend, Decoder):
            runner.backend.observer = lambda layer, part, values: parts[layer].update({part: values})
        result, last = runner.forward(self._step, rows).copy(), parts[runner.config.layers[-1]]
        if runner.config.has_head:
            last |= {FINAL_NORM: runner.backend.final_states(), LOGITS: result}
        else:
            last[OUTPUT] = result[: len(self._step.token_ids), : runner.config.spec.hidden_size]
        return parts, result
