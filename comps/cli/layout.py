"""From flags and a config.json to a whole plan: devices, back ends and layers. Nothing is downloaded for it."""

import contextlib
import dataclasses
from dataclasses import dataclass

from ..common.devices import Gpu
from ..common.errors import VlmeshError
from ..llm_stage.capacity import check_tensor_parallel_size
from ..models.family import Model
from ..models.footprint import Footprint
from ..scheduler.planner import NoRoomError, plan_layers
from ..v1.membership_pb2 import Workload
from .placement import EncoderSeat, Machine, StageSeat, place
from .settings import LayoutOptions

_ONE_STEP = Workload(max_step_tokens=1024, max_num_seqs=1, context=1024)


@dataclass(frozen=True)
class Layout:
    stages: list[StageSeat]
    encoder: EncoderSeat | None
    layers: list[range]
    footprints: list[Footprint]
    note: str = ""


class Planner:
    """`machine` is what is at hand. With --memory, the same kind of device is assumed in those sizes."""

    def __init__(self, options: LayoutOptions, model: Model, machine: Machine) -> None:
        check_tensor_parallel_size(model.decoder, options.tensor_parallel_size)
        self._options, self._spec, self._machine = options, model.decoder, machine
        self._vision = None if options.skip_tokenizer_init else model.vision
        self._sizes = tuple(map(int, options.memory or ()))

    def plan(self) -> Layout:
        try:
            return self._fit(self.count_stages(), self._sizes)
        except NoRoomError as error:
            fewest = self.fewest_stages()
            advice = f"{fewest} stage(s) on devices of {self._largest() / 2**30:.3g} GiB would fit" if fewest else ""
            if not self._sizes and not self._machine.gpus:
                advice = advice and "add hosts with --nnodes, or try --quantization int8"
            raise NoRoomError(f"{error}; {advice}" if advice else str(error)) from None

    def count_stages(self) -> int:
        options, listed = self._options, None
        if len(options.backends) > 1:
            listed = len(options.backends)
        elif self._sizes and not options.layer_split:
            listed = len(self._sizes) // options.tensor_parallel_size if len(self._sizes) > 1 else self.fewest_stages()
        options = options.model_copy(update={"pipeline_parallel_size": options.pipeline_parallel_size or listed})
        return options.count_stages(self._spec.num_layers, self._spec.max_positions)

    def fewest_stages(self) -> int | None:
        """On as many devices as it takes, each like the largest at hand."""
        free = self._options.model_copy(update={"layer_split": None, "backend": [*self._options.backends, None][0]})
        for num_stages in range(1, self._spec.num_layers + 1):
            with contextlib.suppress(VlmeshError):
                self._fit(num_stages, (self._largest(),), free)
                return num_stages
        return None

    def _largest(self) -> int:
        return max(self._sizes or [gpu.memory_bytes for gpu in self._machine.gpus] or self._machine.cpu_pools)

    def _fit(self, num_stages: int, sizes: tuple[int, ...], options: LayoutOptions | None = None) -> Layout:
        options = options or self._options
        num_ranks = num_stages * options.tensor_parallel_size
        if len(sizes) > 1 and len(sizes) not in (num_ranks, num_ranks + 1):
            raise VlmeshError(f"--memory lists {len(sizes)} devices for {num_ranks} rank(s); one more is the encoder's")
        try:
            return self._attempt(options, num_stages, sizes * num_ranks if len(sizes) == 1 else sizes)
        except NoRoomError:
            if len(sizes) == 1 and self._vision and self._encoder_needs_own_device(options, num_stages, sizes):
                return self._attempt(options, num_stages, sizes * (num_ranks + 1))
            if self._machine.gpus or options.backend or options.quantization or options.dtype != "auto":
                raise
        layout = self._fit(num_stages, sizes, options.model_copy(update={"dtype": "bfloat16"}))
        return dataclasses.replace(layout, note="the weights stay in bfloat16, since in float32 they would not fit")

    def _encoder_needs_own_device(self, options: LayoutOptions, num_stages: int, sizes: tuple[int, ...]) -> bool:
        """Whether it leaves stage 0 no room even for one layer."""
        machine = self._with_sizes(sizes * num_stages * options.tensor_parallel_size)
        (first, *_), _ = place(options, machine, [None] * num_stages, self._vision)
        return not Footprint.of(self._spec, first.setup.capacity, _ONE_STEP, 1, first=True, last=False).fits

    def _attempt(self, options: LayoutOptions, num_stages: int, sizes: tuple[int, ...]) -> Layout:
        backends = options.backends if len(options.backends) > 1 else [options.backend] * num_stages
        stages, encoder = place(options, self._with_sizes(sizes), backends, self._vision)
        capacities = [stage.setup.capacity for stage in stages]
        layers, workload = plan_layers(self._spec, capacities, options)
        footprints = [Footprint.of_layers(self._spec, c, workload, r) for c, r in zip(capacities, layers, strict=True)]
        return Layout(stages, encoder, layers, footprints)

    def _with_sizes(self, sizes: tuple[int, ...]) -> Machine:
        gpus = self._machine.gpus
        if not sizes:
            return self._machine
        if not gpus:
            return Machine(cpu_pools=sizes)
        narrow = all(gpu.has_bfloat16 for gpu in gpus)
        return Machine(tuple(Gpu(index, gpus[0].name, size, narrow) for index, size in enumerate(sizes)))
