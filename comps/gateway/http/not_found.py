"""Answers for a path that is no route. Most come of a base URL with one /v1 too few or too many."""

import difflib
from collections.abc import Collection

from starlette.types import Receive, Scope, Send

from ..errors import ApiError

_MAX_COMPARED = 100
_FOR_LOADING_ADAPTERS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class NotFound:
    def __init__(self, paths: Collection[str]) -> None:
        self._paths = [path for path in paths if "{" not in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"][:_MAX_COMPARED]
        raise ApiError(404, f"there is no route {path!r}; {self._advice(path.rstrip('/'))}", code="unknown_url")

    def _advice(self, path: str) -> str:
        if path in _FOR_LOADING_ADAPTERS:
            return "adapters cannot be changed at run time; give them to --lora-modules when the stages start"
        if f"/v1{path}" in self._paths:
            return f"/v1 is missing: the route is /v1{path}, so end the client's base URL with /v1"
        if (shorter := path.removeprefix("/v1")) != path and shorter in self._paths:
            return f"the route is {shorter}, so leave /v1 out of the client's base URL"
        (nearest,) = difflib.get_close_matches(path, self._paths, n=1, cutoff=0)
        return f"the nearest is {nearest}, and /docs lists them all"
