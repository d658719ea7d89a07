"""OPEA's routes, which make the gateway its LVM microservice."""

from fastapi import APIRouter, Response

from ....component import opea
from ..shared.dialect import Routes
from .parser import lvm_request
from .schemas import LvmBody
from .writer import LvmWriter


class OpeaRoutes(Routes):
    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/lvm")(self.lvm)
        router.get(opea.HEALTH_CHECK)(self.health_check)
        router.get(opea.STATISTICS)(self.statistics)

    async def lvm(self, body: LvmBody) -> Response:
        """Answers a question about images, or about what a retriever found. A stream's events are bytes literals."""
        # An orchestrator may pass on any name, which matters only where there is a choice.
        request, _ = self._for_model(lvm_request(body), body.model if self._models.may_have_adapters else None)
        return self._answer(request, LvmWriter(body.metadata), body.stream)

    async def health_check(self) -> dict[str, str]:
        """The service's name and version if a request can be served; else a 503 that names what is missing."""
        self._upstream.check_serving()
        return opea.description("gateway")

    async def statistics(self) -> dict[str, dict[str, float | None]]:
        """The median, 99th percentile and mean of the latest requests' latencies, in seconds."""
        return opea.statistics("gateway")
