"""Tests of the Triton kernels run on a GPU where there is one, and else in Triton's interpreter."""

import numpy as np
import pytest

from vlmesh.common.devices import visible_gpus
from vlmesh.llm_stage.backends.base import Batch

DEVICE = "cuda:0" if visible_gpus() else "cpu"
ANYWHERE = [pytest.mark.cuda] if visible_gpus() else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DTYPES = ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.cuda)]  # the interpreter has no bfloat16
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def batch_of(past, rows, tables, head_dim, **images):
    angles = np.tile(np.random.default_rng(0).uniform(0, 7, (sum(rows), head_dim // 2)).astype(np.float32), 2)
    fields = (past, np.cumsum([0, *rows]), np.concatenate(tables), np.cumsum([0, *map(len, tables)]), [])
    return Batch(np.cos(angles), np.sin(angles), *(np.array(field, np.int32) for field in fields), **images)
