"""What a request's `model` may name: the model under any of its names, or one of the mesh's LoRA adapters."""

from collections.abc import Sequence
from typing import NamedTuple

from ...v1.membership_pb2 import ROLE_LLM_STAGE, Adapter
from ..errors import ApiError
from .upstream import Upstream


class Served(NamedTuple):
    name: str
    """As answers have it."""

    adapter: Adapter | None = None


class ServedModels:
    def __init__(self, names: Sequence[str], upstream: Upstream) -> None:
        self._names = names
        self._upstream = upstream

    @property
    def own_names(self) -> Sequence[str]:
        return self._names or [self._upstream.mesh.model.name]

    @property
    def names(self) -> list[str]:
        """The model's come first, since clients take the first for a default."""
        usable = [adapter.name for adapter in self._upstream.mesh.adapters if not adapter.unavailable]
        return list(dict.fromkeys([*self.own_names, *usable]))

    @property
    def _are_known(self) -> bool:
        """Only stages tell of adapters."""
        upstream = self._upstream
        return upstream.was_ready or any(member.role == ROLE_LLM_STAGE for member in upstream.mesh.members)

    @property
    def may_have_adapters(self) -> bool:
        return bool(self._upstream.mesh.adapters) or not self._are_known

    def choose(self, asked: str | None) -> Served:
        own = self.own_names
        adapter = next((adapter for adapter in self._upstream.mesh.adapters if adapter.name == asked), None)
        if adapter and asked in own:
            raise ApiError(500, f"{asked!r} names both the model and an adapter; give one of them another name")
        if adapter:
            return Served(adapter.name, adapter)
        if not asked or asked in own:
            return Served(own[0])
        if not self._are_known:
            self._upstream.check_serving()
        message = f"the model {asked[:200]!r} does not exist; this server has {', '.join(map(repr, self.names))}"
        raise ApiError(404, message, "model", "model_not_found")
