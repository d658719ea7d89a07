"""Which model answers a request, and how it is told from another."""

from ...common.errors import VlmeshError
from ...common.masking import mask_url
from ..client import get
from .item import Item, digest, entries, field
from .settings import BatchSettings


class Models:
    """Those that the server lists now."""

    def __init__(self, settings: BatchSettings) -> None:
        self._weights: dict[str, object]
        """By name, what the server tells of them: a mesh's revision and an adapter's digest, or vLLM's `root`."""
        listed = [model for model in entries(get(settings, "/v1/models"), "data") if field(model, "id") is not None]
        if any(model.get("owned_by") == "vlmesh" for model in listed):
            mesh = get(settings, "/v1/mesh")
            revision = field(mesh, "revision")
            self._weights = {str(model["id"]): revision for model in listed}
            self._weights |= {one["name"]: [revision, one["digest"]] for one in entries(mesh, "adapters")}
        else:
            self._weights = {str(model["id"]): model.get("root") for model in listed}
        self._asked: set[str] = set()
        self._chosen = settings.model
        self._first = next(iter(self._weights), None)
        if not (self._chosen or self._first):
            raise VlmeshError(f"{mask_url(settings.url)} lists no model; name one with --model")

    def name(self, item: Item) -> object:
        return self._chosen or field(item.body, "model") or self._first

    def digest(self, item: Item) -> str:
        name = self.name(item)
        if str(name) in self._weights:
            self._asked.add(str(name))
        return digest([name, self._weights.get(str(name))])

    def have_changed(self, later: "Models") -> bool:
        """Of those that any item asked. Another adapter may change freely."""
        return any(later._weights.get(name, self._weights[name]) != self._weights[name] for name in self._asked)
