"""Loads the layers of an assignment and sizes the pools."""

import dataclasses
import gc
import hashlib
import importlib
import logging
from collections.abc import Collection

from .. import __version__
from ..common import host
from ..common.devices import pin_exact_sizes, select_gpus
from ..common.errors import VlmeshError, one_line
from ..common.rpc import versions
from ..models.adapters.served import OWN, open_adapters
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..models.files.checksums import FileVersions
from ..planning.footprint import Footprint
from ..v1 import membership_pb2 as pb
from .backend_info import BACKENDS
from .backends import import_backend
from .backends.base import BackendConfig
from .capacity import check_tensor_parallel_size, set_up
from .mirror.copies import Source
from .profile import measure_peak
from .runner import Runner
from .sampling.grammar import Grammars
from .settings import StageSettings
from .weight_cache import WeightCache
from .weights import StageWeights

log = logging.getLogger(__name__)

FEATURES = (
    versions.TOKEN_LIMITS,
    versions.WINDOW_BLOCKS,
    versions.TWO_WAY_IMAGES,
    versions.STATES,
    versions.POSITION_AXES,
    versions.CARRIED_ROWS,
    versions.LABELS,
    versions.MIRROR,
    versions.ADAPTERS,
)


def layers_of(assignment: pb.Assignment) -> range:
    return range(assignment.layers.first, assignment.layers.end)


@dataclasses.dataclass
class _Loaded:
    runner: Runner
    source: Source
    checksums: dict[str, int]
    peak: tuple[pb.Workload, int | None] | None = None
    has_place: bool = False

    def damage(self) -> str:
        """To the cached weights that it has mapped."""
        placement = self.runner.config.placement
        return placement.failure() if placement else ""

    def failure(self, silence_s: float) -> str:
        """Damage is none until it has a place, since it can be loaded again before that."""
        return (self.has_place and self.damage()) or self.runner.backend.failure(silence_s)

    def close(self) -> None:
        if placement := self.runner.config.placement:
            placement.close()
        self.runner.backend.close()


class Loader:
    """Keeps what it loaded, so an epoch with the same layers starts at once. Load on the compute thread."""

    def __init__(self, settings: StageSettings, checkpoint: Checkpoint, model: Model) -> None:
        num_ranks = settings.tensor_parallel_size
        check_tensor_parallel_size(model.decoder, num_ranks)
        self.settings = settings
        self._checkpoint = checkpoint
        self._adapters, self.model = open_adapters(settings.lora_modules, checkpoint, model)
        self.grammars = Grammars(checkpoint, model)
        gpus = () if settings.needs_cpu(settings.backend) else select_gpus(settings, num_ranks)
        self.setup = set_up(settings, gpus, self.model)
        if self.setup.note:
            log.warning("this stage uses %s: %s", self.setup.backend, self.setup.note)
        self._num_threads = settings.threads or host.default_threads()
        is_native = self.setup.backend == "native"
        self._cache = WeightCache.open(settings, checkpoint, self.setup.precision) if is_native else None
        self.maps_weights = self._cache is not None
        self._loaded: dict[range, _Loaded] = {}
        self._checked: dict[range, tuple[FileVersions, dict[str, int]]] = {}
        self.checksums: dict[str, int] = {}
        """Of the layers that it loaded last, and of the tokenizer's files. A hub's commit needs none."""

        if settings.cpu_offload_gb and gpus:
            pin_exact_sizes()
        import_backend(self.setup.backend, num_ranks)  # now, so that a standby need not when streams wait for it
        if gpus and settings.dtype in ("auto", "bfloat16") and self.setup.precision.arithmetic == "float16":
            log.warning("%s has no bfloat16, so this stage computes in float16", gpus[0].name)
        if settings.cpu_offload_gb and not gpus:
            log.info("--cpu-offload-gb has no effect: this stage computes on the CPU, where its weights already are")

    def offer(self) -> pb.StageStatus:
        """What the planner needs to know before anything is loaded."""
        return pb.StageStatus(
            backend=self.setup.backend,
            capacity=self.setup.capacity,
            devices=self.setup.devices,
            host_id=host.host_id(),
            cpus=host.cpus(),
            num_threads=self._num_threads,
            index=self.settings.stage_index,
            spare=self.settings.spare,
            step_version=versions.VERSION,
            features=FEATURES,
            arithmetic=f"DTYPE_{self.setup.precision.arithmetic.upper()}",
            adapters={name: adapter.digest for name, adapter in self._adapters.items() if name != OWN},
        )

    def failure(self, silence_s: float) -> str:
        failures = (loaded.failure(silence_s) for loaded in list(self._loaded.values()))
        return next(filter(None, failures), "")

    def footprint(self, assignment: pb.Assignment) -> Footprint:
        return Footprint.of_layers(self.model.decoder, self.setup.capacity, assignment.workload, layers_of(assignment))

    def source(self, assignment: pb.Assignment) -> Source:
        """Its format covers all that the bytes of a unit depend on. Any release may lay them out anew."""
        setup, spec = self.setup, self.model.decoder.for_context(assignment.max_model_len)
        parts = (
            (__version__, self._checkpoint.revision, setup.backend, len(setup.devices), assignment.block_size),
            (setup.precision, spec.rope.divisors, spec.is_recurrent and BACKENDS[setup.backend].state_layout()),
        )
        return Source(layers_of(assignment), hashlib.sha256(repr(parts).encode()).hexdigest()[:32])

    @property
    def runners(self) -> dict[Source, Runner]:
        return {loaded.source: loaded.runner for loaded in self._loaded.values()}

    def read_ahead(self, assignment: pb.Assignment) -> None:
        """Downloads its shards and takes its checksums, so that a load need not. Any thread may call it."""
        layers = layers_of(assignment)
        weights = self._weights(layers)
        if not self._cache:  # which takes and keeps its own
            self._take_checksums(weights, layers, num_threads=1)

    def load(self, assignment: pb.Assignment) -> Runner:
        """Frees all other layers first."""
        self.keep_only([layers_of(assignment)])
        loaded = self._load(assignment, is_standby=False)
        loaded.has_place = True
        if placement := loaded.runner.config.placement:
            placement.settle()
        return loaded.runner

    def load_beside(self, assignment: pb.Assignment) -> Runner:
        """For a standby. Where there is a cache of weights, they stay mapped."""
        return self._load(assignment, is_standby=True).runner

    def keep_only(self, kept: Collection[range]) -> None:
        dropped = [layers for layers in self._loaded if layers not in kept]
        for layers in dropped:
            self._loaded.pop(layers).close()  # popped first, or `failure` would report the ranks' end
        if dropped:
            gc.collect()
            if self.setup.capacity.on_gpu:  # else torch would keep the card reserved
                importlib.import_module("torch").cuda.empty_cache()

    def _load(self, assignment: pb.Assignment, is_standby: bool) -> _Loaded:
        footprint = self.footprint(assignment)
        try:
            loaded = self._with_weights(assignment, footprint, is_standby)
            self._size_pools(loaded, assignment, footprint)
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, which this module must not import
                raise
            raise VlmeshError(
                f"the GPU is full; lower --gpu-memory-utilization if other programs use it: {one_line(error)[:200]}"
            ) from None
        self.checksums = loaded.checksums
        return loaded

    def _with_weights(self, assignment: pb.Assignment, footprint: Footprint, is_standby: bool) -> _Loaded:
        setup, layers = self.setup, layers_of(assignment)
        config = BackendConfig(
            self.model.decoder.for_context(assignment.max_model_len),
            layers,
            assignment.block_size,
            setup.precision,
            self._num_threads,
            setup.devices,
            footprint.num_offloaded_layers,
            self._checkpoint.name,
            self._checkpoint.revision,
            self.settings.enforce_eager,
            self._adapters,
        )
        if layers not in self._loaded or self._loaded[layers].runner.config != config or self._loaded[layers].damage():
            self.keep_only(self._loaded.keys() - {layers})
            self._loaded[layers] = self._new(config, self.source(assignment), is_standby)
        return self._loaded[layers]

    def _new(self, config: BackendConfig, source: Source, is_standby: bool) -> _Loaded:
        setup, weights, threads = self.setup, self._weights(config.layers), self._num_threads
        placement = self._cache.place(weights, threads, is_standby) if self._cache else None
        config = dataclasses.replace(config, placement=placement)
        runner = Runner(setup.backend, config, weights, setup.capacity.embedding_on_disk)
        if placement:
            placement.loaded()
        # Last, so that it also fails if a file changed while another rank read it.
        checksums = placement.checksums if placement else self._take_checksums(weights, config.layers, threads)
        return _Loaded(runner, source, {} if self._checkpoint.on_hub else checksums | self.grammars.checksums)

    def _size_pools(self, loaded: _Loaded, assignment: pb.Assignment, footprint: Footprint) -> None:
        capacity, workload = self.setup.capacity, assignment.workload
        runner, unit_bytes = loaded.runner, loaded.runner.backend.unit_bytes
        if loaded.peak is None or loaded.peak[0] != workload:
            loaded.peak = (workload, None if capacity.kv_cache_bytes else measure_peak(runner, workload))
        if peak := loaded.peak[1]:
            needed = capacity.runtime_bytes + peak
            log.info("beside its KV pool this stage needs %.2f times what was planned", needed / footprint.fixed_bytes)
            footprint = dataclasses.replace(footprint, fixed_bytes=needed)
        pool_bytes = footprint.pool_bytes * len(self.setup.devices)
        pools = footprint.rule.within(pool_bytes, unit_bytes, assignment.max_num_blocks)
        if not any(pools):
            least = footprint.rule.for_context(1).num_bytes(unit_bytes)
            raise VlmeshError(f"the KV pool has {pool_bytes} bytes, and one block takes {least}")
        if pools != runner.pools:
            runner.allocate(pools)

    def _weights(self, layers: range) -> StageWeights:
        return StageWeights(self._checkpoint, self.model, layers, 0, len(self.setup.devices))

    def _take_checksums(self, weights: StageWeights, layers: range, num_threads: int) -> dict[str, int]:
        if self._checkpoint.on_hub:
            return {}
        if layers not in self._checked or not self._checked[layers][0].are_current():
            files = FileVersions(self._checkpoint.folder / shard for shard in self._checkpoint.shards())
            self._checked[layers] = files, weights.checksums(num_threads)
        return self._checked[layers][1]
