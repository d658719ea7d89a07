"""From flags and a config.json to a whole plan: devices, back ends and layers. Nothing is downloaded for it."""

import contextlib
import json
from dataclasses import dataclass, replace

from ...common import host
from ...common.devices import Gpu
from ...common.errors import VlmeshError
from ...llm_stage.capacity import check_tensor_parallel_size
from ...models.family import Model
from ...planning.footprint import Footprint
from ...planning.planner import NoRoomError, count_stages, plan_layers
from ..settings import LayoutOptions
from .placement import EncoderPlacement, Machine, StagePlacement, place, served_vision

_MOST_CPU_TILE_TOKENS = 4096


@dataclass(frozen=True)
class Layout:
    stages: list[StagePlacement]
    encoder: EncoderPlacement | None
    layers: list[range]
    footprints: list[Footprint]
    note: str = ""


class Planner:
    """`machine` is what is at hand. With --memory, the same kind of device is assumed in those sizes."""

    def __init__(self, options: LayoutOptions, model: Model, machine: Machine) -> None:
        check_tensor_parallel_size(model.decoder, options.tensor_parallel_size)
        self._options, self._spec, self._machine = options, model.decoder, machine
        self._model = model
        self._vision = served_vision(options, model)
        self._sizes = tuple(map(int, options.memory or ()))

    def plan(self) -> Layout:
        try:
            layout = self._fit(self.count_stages(), self._sizes)
        except NoRoomError as error:
            fewest = self.fewest_stages()
            advice = f"{fewest} stage(s) on devices of {self._largest() / 2**30:.3g} GiB would fit" if fewest else ""
            if not self._sizes and not self._machine.gpus:
                compress = "" if self._model.schemes else ", or try --quantization int8"
                advice = advice and f"add hosts with --nnodes{compress}"
            shared = " Stage 0 shares its device with the encoder, unless there is one more." if self._vision else ""
            raise NoRoomError((f"{error}; {advice}." if advice else f"{error}.") + shared) from None
        return replace(layout, note="; ".join(filter(None, [layout.note, self._resolution_note(layout)])))

    def count_stages(self) -> int:
        options, listed = self._options, None
        if len(options.backends) > 1:
            listed = len(options.backends)
        elif self._sizes and not options.layer_split:
            whole_stages = max(len(self._sizes) // options.tensor_parallel_size, 1)
            listed = whole_stages if len(self._sizes) > 1 else self.fewest_stages()
        elif not options.layer_split and 0 < len(self._machine.gpus) < 2 * options.tensor_parallel_size:
            listed = 1  # stages that share a GPU would each read their weights for half the batch
        options = options.model_copy(update={"pipeline_parallel_size": options.pipeline_parallel_size or listed})
        return count_stages(self._spec, options)

    def fewest_stages(self) -> int | None:
        """On as many devices as it takes, each like the largest at hand."""
        free = self._options.model_copy(update={"layer_split": None, "backend": [*self._options.backends, None][0]})
        for num_stages in range(1, self._spec.num_layers + 1):
            with contextlib.suppress(VlmeshError):
                self._fit(num_stages, (self._largest(),), free)
                return num_stages
        return None

    def check_devices(self, layout: Layout) -> None:
        """For `serve`: --memory may describe less than the machine has, but not more."""
        gpus = self._machine.gpus
        used = {device for stage in layout.stages for device in stage.setup.devices}
        used |= {layout.encoder.device} if layout.encoder else set()
        if gpus and len(used) > len(gpus):
            raise VlmeshError(f"the plan takes {len(used)} GPUs, and {len(gpus)} are visible")
        for gpu, size in zip(gpus, self._sizes * len(gpus) if len(self._sizes) == 1 else self._sizes, strict=False):
            if f"cuda:{gpu.index}" in used and size * self._options.gpu_memory_utilization > gpu.memory_bytes:
                raise VlmeshError(f"--memory overstates GPU {gpu.index}, which has {gpu.memory_bytes / 2**30:.1f} GiB")
        offloaded = sum(f.weight_bytes * f.num_offloaded_layers // f.num_layers for f in layout.footprints)
        if offloaded > host.memory_bytes():
            raise VlmeshError(f"--cpu-offload-gb takes {offloaded / 2**30:.0f} GiB in all, more than this host has")

    def _resolution_note(self, layout: Layout) -> str:
        """Better said at the start than found out by waiting for a photo."""
        spec = self._vision and self._vision.spec
        if not (spec and layout.encoder and layout.encoder.device == "cpu" and spec.max_tokens > _MOST_CPU_TILE_TOKENS):
            return ""
        flag = json.dumps({"max_pixels": 1024 * spec.tile_size**2})
        return (
            f"a picture may be {spec.max_tokens:,} tokens in one piece, so on a CPU a large photo holds up all others "
            f"for minutes or longer; --mm-processor-kwargs '{flag}' makes it 1,024 at most"
        )

    def _largest(self) -> int:
        return max(self._sizes or [gpu.memory_bytes for gpu in self._machine.gpus] or self._machine.cpu_pools)

    def _fit(self, num_stages: int, sizes: tuple[int, ...], options: LayoutOptions | None = None) -> Layout:
        options = options or self._options
        num_ranks = num_stages * options.tensor_parallel_size
        if len(sizes) > 1 and len(sizes) not in (num_ranks, num_ranks + 1):
            raise VlmeshError(f"--memory lists {len(sizes)} devices for {num_ranks} rank(s); one more is the encoder's")
        machine = self._with_sizes(sizes * num_ranks if len(sizes) == 1 else sizes)
        backends = options.backends if len(options.backends) > 1 else [options.backend] * num_stages
        try:
            stages, encoder = place(options, machine, backends, self._vision, self._model)
            split = plan_layers(self._spec, [stage.setup.capacity for stage in stages], options)
        except NoRoomError:
            stored = self._model.stored_dtype
            has_flags = options.backend or options.rounding or options.dtype != "auto"
            if self._machine.gpus or has_flags or stored == "float32":
                raise
            # Where the native back end cannot serve, the others widen the weights unless they are told not to.
            layout = self._fit(num_stages, sizes, options.model_copy(update={"dtype": stored}))
            return replace(layout, note=f"the weights stay in {stored}, since in float32 they would not fit")
        return Layout(stages, encoder, split.layers, split.footprints)

    def _with_sizes(self, sizes: tuple[int, ...]) -> Machine:
        gpus = self._machine.gpus
        if not sizes:
            return self._machine
        if not gpus:
            return Machine(cpu_pools=sizes)
        has_bfloat16 = all(gpu.has_bfloat16 for gpu in gpus)
        return Machine(tuple(Gpu(index, gpus[0].name, size, has_bfloat16) for index, size in enumerate(sizes)))
