"""Which model answers a request, and how it is told from another."""

from ...common.errors import VlmeshError
from ...common.masking import mask_url
from ..client import get
from .item import Item, digest, entries, field
from .settings import BatchSettings


class Models:
    """Those that the server lists now."""

    def __init__(self, settings: BatchSettings) -> None:
        self.weights: dict[str, object]
        """By name, what the server tells of them: a mesh's revision and an adapter's digest, or vLLM's `root`."""
        listed = [model for model in entries(get(settings, "/v1/models"), "data") if field(model, "id") is not None]
        if any(model.get("owned_by") == "vlmesh" for model in listed):
            mesh = get(settings, "/v1/mesh")
            revision = field(mesh, "revision")
            self.weights = {str(model["id"]): revision for model in listed}
            self.weights |= {one["name"]: [revision, one["digest"]] for one in entries(mesh, "adapters")}
        else:
            self.weights = {str(model["id"]): model.get("root") for model in listed}
        self._chosen = settings.model
        self._first = next(iter(self.weights), None)
        if not (self._chosen or self._first):
            raise VlmeshError(f"{mask_url(settings.url)} lists no model; name one with --model")

    def name(self, item: Item) -> object:
        return self._chosen or field(item.body, "model") or self._first

    def digest(self, item: Item) -> str:
        name = self.name(item)
        return digest([name, self.weights.get(str(name))])
