"""Back ends: each builds a range of decoder layers from a DecoderSpec."""

import pkgutil
from collections.abc import Callable
from typing import cast

from ...common.errors import VlmeshError
from ...layers.features import features_of
from ..backend_info import BACKENDS
from ..weights import StageWeights
from .base import Backend, BackendConfig

Factory = Callable[[BackendConfig, StageWeights], Backend]


def import_backend(name: str, num_ranks: int) -> Factory:
    """Imports only the runtime that is asked for: each costs hundreds of megabytes."""
    info = BACKENDS[name]
    return cast(Factory, pkgutil.resolve_name(f"{__name__}.{info.ranks_path if num_ranks > 1 else info.path}"))


def load_backend(name: str, config: BackendConfig, weights: StageWeights) -> Backend:
    if lacking := features_of(config.spec, bool(config.adapters)) - BACKENDS[name].features:
        raise VlmeshError(f"the {name} back end has no {min(lacking)}; use --backend torch")
    return import_backend(name, len(config.devices))(config, weights)
