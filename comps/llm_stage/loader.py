"""Loads the layers of an assignment and sizes the KV pool."""

import logging
import time

from ..common import host
from ..common.errors import VlmeshError
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..v1 import membership_pb2 as pb
from .backends.base import BackendConfig
from .precision import choose_precision
from .runner import Runner
from .settings import StageSettings
from .weights import StageWeights

log = logging.getLogger(__name__)


class Loader:
    """Keeps what it loaded, so an epoch with the same layers starts at once. Call it on the compute thread."""

    def __init__(self, settings: StageSettings, checkpoint: Checkpoint, model: Model) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self.model = model
        self._memory_bytes = settings.memory or host.memory_bytes()
        self._num_threads = settings.threads or host.default_threads()
        self._precision = choose_precision(settings.backend, settings.dtype, settings.quantization)
        self._runner: Runner | None = None

    def offer(self) -> pb.StageStatus:
        """What the planner needs to know before anything is loaded."""
        settings = self._settings
        return pb.StageStatus(
            backend=settings.backend,
            memory_bytes=self._memory_bytes,
            bytes_per_weight=self._precision.bytes_per_weight,
            host_id=host.host_id(),
            cpus=host.cpus(),
            num_threads=self._num_threads,
            index=settings.stage_index,
        )

    def load(self, assignment: pb.Assignment) -> Runner:
        settings = self._settings
        layers = range(assignment.layers.first, assignment.layers.end)
        config = BackendConfig(self.model.decoder, layers, assignment.block_size, self._precision, self._num_threads)
        if self._runner is None or self._runner.config != config:
            self._runner = None  # frees the old layers before the new ones load
            started = time.monotonic()
            self._runner = Runner(settings.backend, config, StageWeights(self._checkpoint, self.model, layers))
            log.debug("loaded layers %d:%d in %.1f s", layers.start, layers.stop, time.monotonic() - started)
        runner = self._runner
        kv_bytes = settings.kv_cache_memory or max(self._memory_bytes - runner.weight_bytes, 0) // 4
        num_blocks = min(kv_bytes // runner.block_bytes, assignment.max_num_blocks)
        if not num_blocks:
            raise VlmeshError(f"--kv-cache-memory is {kv_bytes} bytes, and one block takes {runner.block_bytes}")
        if num_blocks != runner.num_blocks:
            runner.allocate(num_blocks)
        return runner
