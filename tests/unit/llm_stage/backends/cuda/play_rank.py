"""One of two ranks on the CPU, of which the second has faults. It prints a line for each turn."""

import functools
import json
import os
import sys
from unittest import mock

import numpy as np
import torch

from support.gpu import Tape, batch_of
from vlmesh.llm_stage.backends.base import BackendConfig
from vlmesh.llm_stage.backends.torch.collectives import join_group
from vlmesh.llm_stage.backends.torch.cuda.trials import Trials
from vlmesh.llm_stage.backends.torch.decoder import Decoder
from vlmesh.llm_stage.precision import Precision
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.planning.pools import Pools

folder, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
checkpoint, model = open_model(folder)
spec, precision = model.decoder, Precision("float32", "float32", "float32", 4)
config = BackendConfig(spec, range(1), 32, precision, 2, ("cpu", "cpu"))
decoder = Decoder(config, StageWeights(checkpoint, model, config.layers, rank, 2), rank)
join_group(config.devices, rank, store)
decoder.allocate(Pools(4))
rows = torch.from_numpy(np.random.default_rng(0).normal(0, 1, (2, spec.hidden_size)).astype(np.float32))
step = functools.partial(decoder.run, batch_of([0], [2], [[3]], range(spec.head_dim)), rows)
expected = step()


def refuse(*arguments):
    raise RuntimeError("not on this rank")


def turn(name, second_ranks_recorder=None):
    if second_ranks_recorder:
        with torch.inference_mode():
            decoder.fused.capture(second_ranks_recorder if rank else Tape, [2])
    has = [bool(decoder.fused), bool(decoder.fused and decoder.fused.graphs)]
    print(json.dumps([name, *has, len(decoder.fallbacks), torch.allclose(step(), expected, atol=1e-4)]), flush=True)
    decoder.fallbacks.clear()


def doubled(work, rehearsal):
    return Tape(lambda: work().mul_(2), rehearsal)


with mock.patch.object(Trials, "check_layer", refuse if rank else Trials.check_layer):
    decoder.use_kernels()
turn("kernels fail")
decoder.use_kernels()
turn("all is well", Tape)
turn("a capture fails", refuse)
turn("a graph is wrong", doubled)
turn("a rank ends", lambda *work: os._exit(0))
