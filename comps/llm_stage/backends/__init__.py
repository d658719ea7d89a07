"""Back ends: each builds a range of decoder layers from a DecoderSpec."""

import importlib

from ..weights import StageWeights
from .base import Backend, BackendConfig


def import_backend(name: str) -> None:
    importlib.import_module(f".{name}", __package__)


def load_backend(name: str, config: BackendConfig, weights: StageWeights) -> Backend:
    """Imports only the runtime that is asked for: each costs hundreds of megabytes."""
    if name == "native":
        from .native import NativeBackend

        return NativeBackend(config, weights)
    if name == "openvino":
        from .openvino import OpenVinoBackend

        return OpenVinoBackend(config, weights)
    from .torch import Decoder, RankGroup

    return RankGroup(config, weights) if len(config.devices) > 1 else Decoder(config, weights)
