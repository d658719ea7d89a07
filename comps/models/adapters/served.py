"""All the adapters that a mesh applies."""

import dataclasses
from collections.abc import Mapping

from ...common.errors import VlmeshError
from ..family import Model
from ..spec import HEAD
from . import Adapter, Base

OWN = ""
"""The name of the adapter that the model itself is, if it is one."""


def open_adapters(modules: Mapping[str, str], checkpoint: Base, model: Model) -> tuple[dict[str, Adapter], Model]:
    """By name: those whose paths are given, and `OWN`. With the model, which then has its `adapter_parameters`.

    It downloads those on the hub, and refuses one that cannot be applied in full.
    """
    adapters = {name: Adapter.open(name, path, checkpoint, model) for name, path in modules.items()}
    if checkpoint.adapter:
        adapters[OWN] = checkpoint.adapter
    if not adapters:
        return adapters, model
    spec = model.decoder
    shapes, counts = dict(spec.tensors(range(spec.num_layers))), [0] * (spec.num_layers + 1)
    of_images = {f"layers.{number}.{module}.weight" for number in spec.cross_layers for module in "kv"}
    held_twice = {f"layers.{number}.k.weight" for number, each in spec.attentions.items() if each.values_are_keys}
    for adapter in adapters.values():
        for name, pair in adapter.place(checkpoint, model).decoder.items():
            if modules and name in of_images:
                raise VlmeshError(
                    f"the adapter {adapter.name}: it changes the keys or values of images ({pair.module}), which all "
                    "requests of a mesh share. Serve its folder as the model instead, without --lora-modules"
                )
            count = pair.a.shape[0] * sum(shapes[name]) * (1 + (name in held_twice))
            counts[-1 if name == HEAD else int(name.split(".")[1])] += count
    return adapters, dataclasses.replace(model, adapter_parameters=tuple(counts))
