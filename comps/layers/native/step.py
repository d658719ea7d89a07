"""What a list reads besides its rows. The arrays' sizes are checked here, and their contents in kernels/src/step.c."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...common.errors import BadInputError
from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, ffi

_NONE: Array = np.empty(0, np.int32)
_FLOATS = {"cos": "rope_width", "sin": "rope_width", "side": "side_width"}


class Step(NamedTuple):
    """The fields are those of a stage's Batch. A list needs only those that its operations read.

    Attention within a tile reads `cos` and `sin` if it has rope. If it has a window, a row sees only its own chunk.
    """

    cos: Array = _NONE
    sin: Array = _NONE
    num_past: Array = _NONE
    row_starts: Array = _NONE
    block_ids: Array = _NONE
    block_starts: Array = _NONE
    window_block_ids: Array = _NONE
    visible_ends: Array = _NONE
    states_in: Array = _NONE
    states_out: Array = _NONE
    num_lasting: Array = _NONE
    side: Array | None = None
    adapters: Array = _NONE


@dataclass
class Needs:
    """The fields that a list reads. Those of floats come with their least number of columns."""

    columns: dict[str, int] = field(default_factory=dict)

    def add(self, *names: str, num_columns: int = 0) -> None:
        self.columns |= {name: max(self.columns.get(name, 0), num_columns) for name in names}

    def fields_of(self, step: Step, num_rows: int) -> dict[str, Pointer]:
        """Those of api.h's Step. They keep their arrays alive."""
        num_chunks = max(len(step.row_starts) - 1, 0)
        num_ids = len(step.block_ids if "block_ids" in self.columns else step.window_block_ids)
        lengths = {"row_starts": num_chunks + 1, "block_starts": num_chunks + 1, "visible_ends": num_rows}
        lengths |= {"block_ids": num_ids, "window_block_ids": num_ids, "adapters": num_rows}
        fields: dict[str, Pointer] = {"num_chunks": num_chunks, "num_block_ids": num_ids}
        for name, least in self.columns.items():
            array = np.ascontiguousarray(getattr(step, name), np.float32 if name in _FLOATS else np.int32)
            if name in _FLOATS:
                fields.setdefault(_FLOATS[name], max(array.shape[-1], least))
                shape: tuple[int, ...] = (num_rows, fields[_FLOATS[name]])
            elif name in ("visible_ends", "adapters") and not array.size:  # no row is in a two-way image, or has one
                continue
            else:
                shape = (lengths.get(name, num_chunks),)
            if array.shape != shape:
                raise BadInputError(f"the step's {name} is of shape {array.shape} and not {shape}")
            fields[name] = ffi.from_buffer("float[]" if name in _FLOATS else "int32_t[]", array)
        return fields
