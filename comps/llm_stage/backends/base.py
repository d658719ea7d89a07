"""What a stage asks of a back end."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ...common.rpc.tensors import Array
from ...models.adapters import Adapter
from ...models.spec import DecoderSpec
from ...planning.pools import Pools
from ..precision import Precision
from ..sampling.logits import HostLogits, Logits
from ..weight_cache.placement import Placement


@dataclass(frozen=True)
class BackendConfig:
    spec: DecoderSpec
    layers: range
    block_size: int
    precision: Precision
    num_threads: int
    devices: tuple[str, ...] = ("cpu",)
    """One per tensor-parallel rank."""

    num_offloaded_layers: int = 0
    model: str = ""
    """With `revision`, it lets another rank's process find the same weights."""

    revision: str | None = None
    enforce_eager: bool = False
    """Capture no CUDA graphs."""

    adapters: Mapping[str, Adapter] = field(default_factory=dict, hash=False)
    """By the names that chunks give, of which the empty one is the model's own. Their order numbers them."""

    placement: Placement | None = field(default=None, compare=False)
    """With a weight cache, what fills the native back end's matrices."""

    @property
    def has_head(self) -> bool:
        return self.layers.stop == self.spec.num_layers


class View(NamedTuple):
    """Rows that attend to the same images."""

    rows: range
    keys: tuple[str, ...]


class Stretch(NamedTuple):
    """Rows of a unit in one of the pools, over all the stage's layers. A state counts as one row."""

    pool: int
    """Its place in `Pools`."""

    unit: int
    rows: range


def _no_ints() -> Array:
    return np.empty(0, np.int32)


@dataclass(frozen=True)
class Batch:
    """A step's chunks as flat arrays. Chunk i has rows row_starts[i]:row_starts[i + 1], and likewise its blocks."""

    cos: Array
    """[rows, columns] float32, as is `sin`. Each attention has its `rope_columns`."""

    sin: Array
    num_past: Array
    """[chunks] int32, as are the rest."""

    row_starts: Array
    block_ids: Array
    block_starts: Array
    logit_rows: Array
    state_rows: Array = field(default_factory=_no_ints)
    """The rows that `Backend.final_states` will give."""

    window_block_ids: Array = field(default_factory=_no_ints)
    """With sliding layers: laid out as `block_ids`. Blocks wholly before the window are 0 and not to be read."""

    visible_ends: Array = field(default_factory=_no_ints)
    """If the step has two-way images: for each row, one past the last token of its sequence that it sees in them."""

    states_in: Array = field(default_factory=_no_ints)
    """With recurrent layers: each chunk's slot to start from, or -1 for zeros."""

    states_out: Array = field(default_factory=_no_ints)
    num_lasting: Array = field(default_factory=_no_ints)
    """The slot that takes each chunk's state, and after how many of its rows. The others are guesses."""

    adapters: Array = field(default_factory=_no_ints)
    """If any row has an adapter: for each row its number, or -1."""

    side: Array | None = None
    """[rows, `Stack.side_size`] float32, if that is not 0."""

    held_images: frozenset[str] = frozenset()
    """Before it computes, a back end drops the cross-attention keys and values of every other image."""

    new_images: dict[str, Array] = field(default_factory=dict)
    """Then it makes them from these [image rows, hidden size] float32 states."""

    views: tuple[View, ...] = ()
    """A row that is in none passes the cross-attention layers unchanged."""

    def slots(self, chunk: int, block_size: int, sliding: bool = False) -> Array:
        """Where in its pool each token of a chunk's sequence lies, up to the chunk's end."""
        table = self.window_block_ids if sliding else self.block_ids
        blocks = table[self.block_starts[chunk] : self.block_starts[chunk + 1]].astype(np.int64)
        length = self.num_past[chunk] + self.row_starts[chunk + 1] - self.row_starts[chunk]
        slots: Array = (blocks[:, None] * block_size + np.arange(block_size)).ravel()[:length]
        return slots


class Backend(Protocol):
    """One thread at a time may call it, but for `export_units`."""

    weight_bytes: int
    unit_bytes: Pools
    """The size of one unit of each pool, over all the stage's layers."""

    fallbacks: Sequence[str] = ()
    """Why it does without a fused kernel or a CUDA graph, a line for each. Complete once `allocate` has returned."""

    is_on_one_gpu: bool = False
    """If so, hidden states may come and go in 16 bits, `logits` does not wait for them, and it has `copy_blocks`."""

    def allocate(self, pools: Pools) -> None:
        """Makes the pools. Call it before `forward`."""

    def allocate_to_profile(self, pools: Pools) -> None:
        """For `peak_bytes` alone, so it may leave out what takes time but no more memory."""
        self.allocate(pools)

    def forward(self, batch: Batch, hidden: Array) -> Array:
        """From float32 [rows, hidden size] to the same, or on the last stage to [logit rows, vocabulary].

        Writes the rows' keys and values to their blocks. The result may be overwritten by the next call.
        """

    def logits(self, batch: Batch, hidden: Array) -> Logits:
        """`forward` on the last stage, for a sampler."""
        return HostLogits(self.forward(batch, hidden))

    def copy_blocks(self, pool: str, moves: Sequence[tuple[int, int]]) -> None:
        """From each first block to the second, in the pool of this name."""
        raise NotImplementedError

    def export_units(self, stretches: Sequence[Stretch]) -> list[bytes]:
        """In the back end's own format. Another thread may call it while steps write other rows."""

    def import_units(self, stretches: Sequence[Stretch], contents: Sequence[bytes]) -> None:
        """The reverse. Contents of a wrong size are a ValueError."""

    def peak_bytes(self) -> int | None:
        """The most that it has had of its device's memory since `allocate`, if it can tell."""
        return None

    def final_states(self) -> Array:
        """On the last stage: the last batch's `state_rows` after the final norm, as float32 [rows, hidden size]."""

    def failure(self, silence_s: float) -> str:
        """Why its other ranks, if it has any, can compute no more, or "". Any thread may ask."""
        return ""

    def close(self) -> None:
        """Ends those ranks in good order, between steps."""
        return


class HostBackend(Backend):
    """One whose pools are arrays in host memory."""

    @abstractmethod
    def views(self, stretch: Stretch) -> list[Array]:
        """Where it lies."""

    def export_units(self, stretches: Sequence[Stretch]) -> list[bytes]:
        return [b"".join(np.ascontiguousarray(view).data for view in self.views(stretch)) for stretch in stretches]

    def import_units(self, stretches: Sequence[Stretch], contents: Sequence[bytes]) -> None:
        for stretch, content in zip(stretches, contents, strict=True):
            views, start = self.views(stretch), 0
            if len(content) != sum(view.nbytes for view in views):
                raise ValueError(f"{len(content)} bytes do not fit {stretch}")
            for view in views:
                view[...] = np.frombuffer(content, view.dtype, view.size, start).reshape(view.shape)
                start += view.nbytes
