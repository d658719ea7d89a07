"""Compares what stages read of a quantised checkpoint with what they read of its dequantised twin."""

import numpy as np
from safetensors.torch import load_file

from support import tiny
from support.quantised import quantised_copy
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model


def take_modules(folders, others, prefix):
    """In a checkpoint and its twin, replaces the modules under the prefix by those of another pair."""

    def replace_them(tensors, other):
        for name in [name for name in tensors if name.startswith(prefix)]:
            del tensors[name]
        tensors.update(
            {name: t for name, t in load_file(other / "model.safetensors").items() if name.startswith(prefix)}
        )

    for folder, other in zip(folders, others, strict=True):
        tiny.edit_tensors(folder, lambda tensors, other=other: replace_them(tensors, other))


def pair(source, folder, kind, group_size=32, **options):
    return quantised_copy(source, folder / "q", kind, group_size, exact=folder / "exact", **options), folder / "exact"


def weights_of(folder, layers=None, rank=0, num_ranks=1):
    checkpoint, model = open_model(str(folder))
    return StageWeights(checkpoint, model, layers or range(model.decoder.num_layers), rank, num_ranks)


def assert_same_weights(folder, exact, num_ranks=1):
    """Returns the names of the quantised tensors."""
    _, model = open_model(str(folder))
    names = [name for name, _ in model.decoder.tensors(range(model.decoder.num_layers))]
    for rank in range(num_ranks):
        ours, theirs = (weights_of(each, None, rank, num_ranks) for each in (folder, exact))
        for name in names:
            expected = theirs.read(name).astype(np.float32)
            # NVFP4's two scales are combined in float32, which may round either way.
            np.testing.assert_allclose(ours.read(name).astype(np.float32), expected, 3e-7, err_msg=name)
            if ours.is_quantised(name):
                expert = len(expected) - 1 if expected.ndim == 3 else None
                part = ours.read_quantised(name, range(3, 13), expert).dequantised()
                np.testing.assert_allclose(part, (expected if expert is None else expected[-1])[3:13], 3e-7)
    quantised = set(filter(ours.is_quantised, names))
    assert quantised == model.schemes.keys()
    return quantised
