"""Compares what stages read of a quantised checkpoint with what they read of its dequantised twin."""

import numpy as np

from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model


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
