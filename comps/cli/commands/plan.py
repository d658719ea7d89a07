"""`vlmesh plan`: how a model would be split, and what each part needs."""

import json
from typing import Any

from rich.console import Console
from rich.table import Table

from ...common.devices import Gpu
from ...models import open_model
from ...models.adapters.served import open_adapters
from ...models.family import Model
from ...planning.layer_sizes import count_parameters
from ...planning.planner import NoRoomError, max_pool_blocks
from ...planning.pools import BLOCK_SIZE
from ..local.layout import Layout, Planner
from ..local.placement import Machine
from ..settings import PlanSettings
from .status import format_size

_ANY_GPU = Machine((Gpu(0, "GPU", 0),))
_ROOMY = 1 << 50


def run(settings: PlanSettings) -> None:
    checkpoint, model = open_model(settings.model, settings.revision)
    _, model = open_adapters(settings.lora_modules, checkpoint, model)
    report = make_report(settings, model)
    if settings.json_:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)


def make_report(settings: PlanSettings, model: Model) -> dict[str, Any]:
    """With --memory the plan is for GPUs of those sizes, unless the flags ask for a CPU."""
    cpu_only = settings.device == "cpu" or settings.needs_cpu(settings.backend)
    machine = _ANY_GPU if settings.memory and not cpu_only else Machine.detect(settings)
    planner = Planner(settings, model, machine)
    try:
        layout, fewest, sized = planner.plan(), planner.fewest_stages(), True
    except NoRoomError:
        if settings.memory or settings.kv_cache_memory:
            raise
        roomy = settings.model_copy(update={"memory": (_ROOMY,), "pipeline_parallel_size": planner.count_stages()})
        layout, fewest, sized = Planner(roomy, model, machine if cpu_only else _ANY_GPU).plan(), None, False
        note = (
            "this machine is too small, so the table assumes devices that are large enough; --memory checks real ones"
        )
    stages = [_stage(settings, model, layout, index, sized) for index in range(len(layout.stages))]
    encoder, (total, active) = layout.encoder, count_parameters(model)
    is_mirrored = settings.spare_stages > 0 and settings.enable_kv_mirror
    mirror_bytes = is_mirrored * sum(stage["kv_cache_bytes"] for stage in stages)
    if sized:
        note = "; ".join(filter(None, [layout.note, _mirror_note(stages, mirror_bytes)]))
    return {
        "model": settings.model,
        "parameters": total,
        "active_parameters": active,
        "stored_format": _stored_format(model),
        "stages": stages,
        "encoder": encoder
        and {
            "backend": encoder.backend,
            "device": encoder.device,
            "shares_with_stage_0": encoder.shares_with_stage_0,
            "weight_bytes": encoder.weight_bytes,
            "peak_bytes": encoder.needed_bytes,
        },
        "mirror_bytes": mirror_bytes,
        "max_model_len": settings.max_model_len or min(stage["longest_context"] for stage in stages),
        "fewest_stages": fewest,
        "note": note or None,
    }


def _stored_format(model: Model) -> str | None:
    schemes = dict.fromkeys(map(str, model.schemes.values()))
    return f"{model.quant_method} ({'; '.join(schemes)})" if schemes else None


def _stage(settings: PlanSettings, model: Model, layout: Layout, index: int, sized: bool) -> dict[str, Any]:
    """`peak_bytes` and `memory_bytes` are of one device; the other sizes are of the whole stage."""
    footprint, setup, layers = layout.footprints[index], layout.stages[index].setup, layout.layers[index]
    spec = model.decoder
    pools = footprint.pools(max_pool_blocks(spec, settings)) if sized else footprint.wanted_pools
    pool_bytes, longest = pools.num_bytes(footprint.unit_bytes), footprint.rule.longest_context(pools)
    return {
        "layers": [layers.start, layers.stop],
        "backend": setup.backend,
        "devices": list(setup.devices),
        "weight_bytes": footprint.weight_bytes,
        "offloaded_layers": footprint.num_offloaded_layers,
        "kv_cache_bytes": pool_bytes * len(setup.devices),
        "kv_cache_tokens": BLOCK_SIZE * (pools.blocks if spec.keeps_all_tokens else pools.window_blocks),
        "window_tokens": BLOCK_SIZE * pools.window_blocks * bool(spec.sliding_window),
        "states": pools.states * spec.is_recurrent,
        "longest_context": min(longest, max(settings.max_model_len or 0, spec.default_context)),
        "peak_bytes": footprint.fixed_bytes + pool_bytes,
        "memory_bytes": setup.capacity.memory_bytes if sized else None,
    }


def _mirror_note(stages: list[dict[str, Any]], mirror_bytes: int) -> str:
    """Beside stages on a CPU, the mirror has the memory that they leave."""
    room = sum(len(stage["devices"]) * (stage["memory_bytes"] - stage["peak_bytes"]) for stage in stages)
    if mirror_bytes <= room or stages[0]["devices"][0] != "cpu":
        return ""
    return (
        f"the stages leave {format_size(room)}, too little to mirror full pools; "
        "lower --kv-cache-memory, or pass --no-enable-kv-mirror"
    )


def _print_table(report: dict[str, Any]) -> None:
    table = Table("", "layers", "back end", "devices", "weights", "KV room", "longest context", "peak", box=None)
    for index, stage in enumerate(report["stages"]):
        offloaded = f" ({stage['offloaded_layers']} offloaded)" if stage["offloaded_layers"] else ""
        table.add_row(
            f"stage {index}",
            "{}:{}".format(*stage["layers"]) + offloaded,
            stage["backend"],
            ",".join(stage["devices"]),
            format_size(stage["weight_bytes"]),
            format_size(stage["kv_cache_bytes"]),
            str(stage["longest_context"]),
            format_size(stage["peak_bytes"]),
        )
    if encoder := report["encoder"]:
        sizes = format_size(encoder["weight_bytes"]), "", "", format_size(encoder["peak_bytes"])
        table.add_row("encoder", "", encoder["backend"], encoder["device"], *sizes)
    if mirror := report["mirror_bytes"]:
        table.add_row("mirror", "", "", "cpu", "", format_size(mirror), "", format_size(mirror))
    Console(markup=False, highlight=False, width=140).print(table)
    if report["stages"][0]["devices"][0] != "cpu":
        print("The peak is that of one GPU. Stage 0's embedding stays in host memory.")
    total, active = report["parameters"], report["active_parameters"]
    print(f"Parameters: {total:,}" + (f", of which {active:,} are active for a token." if active < total else "."))
    if report["stored_format"]:
        print(f"Stored as: {report['stored_format']}.")
    print(f"Context: {report['max_model_len']} tokens.")
    if report["fewest_stages"]:
        print(f"The fewest stages that fit: {report['fewest_stages']}.")
    if report["note"]:
        print(f"Note: {report['note']}.")
