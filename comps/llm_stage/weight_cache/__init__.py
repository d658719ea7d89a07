"""Keeps the native back end's packed matrices on disk, a file for each layer, for second starts and for standbys."""

import logging
import os
from pathlib import Path

import platformdirs

from ...common import host
from ...kernels import instruction_set
from ...models.checkpoint import Checkpoint
from ..precision import Precision
from ..settings import StageOptions
from ..weights import StageWeights
from .folder import Folder
from .placement import Placement
from .sources import Sources, key_of

log = logging.getLogger(__name__)


class WeightCache:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @classmethod
    def open(cls, options: StageOptions, checkpoint: Checkpoint, precision: Precision) -> "WeightCache | None":
        """None if it is turned off, or would take memory that the plan does not count."""
        if not options.weight_cache_size:
            return None
        parent = Path(os.path.expanduser(options.weight_cache_dir or platformdirs.user_cache_dir("vlmesh")))
        if host.file_system(parent) in host.IN_MEMORY:
            log.warning("packed weights are not cached: in %s they would take memory; set --weight-cache-dir", parent)
            return None
        revision = checkpoint.bare.revision  # adapters are computed beside the packed weights
        group = key_of(revision, precision.weights, precision.quantization, instruction_set()).hex()[:16]
        return cls(Folder(parent, options.weight_cache_size, group))

    def place(self, weights: StageWeights, num_threads: int, is_standby: bool) -> Placement:
        """For one load of these weights."""
        return Placement(self._folder, Sources(weights, self._folder, num_threads), is_standby)
