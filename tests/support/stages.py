"""A pipeline of stage runners in the test's own process, for checks on logits."""

import numpy as np
import psutil

from vlmesh.common.devices import visible_gpus
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.backends.base import BackendConfig
from vlmesh.llm_stage.precision import Wanted
from vlmesh.llm_stage.runner import Runner
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.adapters.served import open_adapters
from vlmesh.planning.layer_split import ranges_of
from vlmesh.planning.pools import Pools
from vlmesh.v1.stage_pb2 import Step

BLOCK = 32
NUM_STATES = 8


class Stages:
    def __init__(
        self,
        folder,
        backends,
        counts,
        dtype="float32",
        quantization=None,
        num_blocks=256,
        kv_cache="auto",
        may_fall_back=False,
        lora_modules=(),
        **options,
    ):
        checkpoint, model = open_model(str(folder))
        options["adapters"], _ = open_adapters(dict(lora_modules), checkpoint, model)
        self.runners, self.spec = [], model.decoder
        for backend, layers in zip(backends, ranges_of(counts), strict=True):
            on_gpu = "cuda" in options.get("devices", [""])[0]
            wanted = Wanted(dtype, quantization, visible_gpus() if on_gpu else (), kv_cache=kv_cache)
            precision = BACKENDS[backend].precision(wanted)
            config = BackendConfig(model.decoder, layers, BLOCK, precision, 2, model=str(folder), **options)
            weights = StageWeights(checkpoint, model, layers, 0, len(config.devices))
            self.runners.append(Runner(backend, config, weights))
            self.runners[-1].allocate(Pools(num_blocks, num_blocks, NUM_STATES))
            assert may_fall_back or not self.runners[-1].backend.fallbacks
        self._free = np.random.default_rng(0).permutation(num_blocks).tolist()

    def close(self):
        for runner in self.runners:
            runner.backend.close()

    def logits(self, sequences, chunk_size, image=None, adapters=None):
        """Runs the sequences together on scattered blocks. Gives, for each, the logits after every chunk.

        `image` is the first sequence's image: its embeddings, and the position of each of their rows. `adapters` has
        the name of each sequence's.
        """
        tables = [[self._free.pop() for _ in range(0, len(tokens), BLOCK)] for tokens in sequences]
        results = [{} for _ in sequences]
        for start in range(0, max(map(len, sequences)), chunk_size):
            step, slots = Step(), []
            for number, (tokens, table, result) in enumerate(zip(sequences, tables, results, strict=True)):
                end = min(start + chunk_size, len(tokens))
                if start < end:
                    blocks = table[: -(-end // BLOCK)]
                    chunk = step.chunks.add(num_past=start, num_tokens=end - start, block_ids=blocks, sampling={})
                    chunk.adapter = adapters[number] if adapters else ""
                    chunk.state_in = chunk.state_out = number
                    if window := self.spec.sliding_window:
                        chunk.window_block_ids.extend(b ^ 1 for b in blocks[max(start + 1 - window, 0) // BLOCK :])
                    step.token_ids.extend(tokens[start:end])
                    step.positions.extend(range(start, end))
                    slots.append((result, end - 1))
            for row, position in enumerate(image[1] if image else []):
                if start <= position < start + chunk_size:
                    step.images.add(key="image", image_row=row, step_row=position - start, num_rows=1)
            hidden = self.runners[0].embed(step, {"image": image[0]} if image else {})
            for runner in self.runners:
                hidden = runner.forward(step, hidden).copy()
            for (result, position), row in zip(slots, hidden, strict=True):
                result[position] = row
        return results


def other_ranks(pid=None):
    """A stage's children, less the resource tracker that multiprocessing starts."""
    return [child for child in psutil.Process(pid).children() if "--multiprocessing-fork" in child.cmdline()]


def largest_error(ours, expected):
    return max(np.abs(row - expected[position]).max() for position, row in ours.items())
