"""The gateway's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..common.telemetry.load_metrics import load_metrics
from ..component.monitor import LATENCY_BUCKETS
from ..v1 import membership_pb2 as pb

FIRST_TOKEN = Histogram(
    "vlmesh_time_to_first_token_seconds", "From a request's arrival to a choice's first token.", buckets=LATENCY_BUCKETS
)
TOKEN_GAP = Histogram("vlmesh_time_between_tokens_seconds", "Between two tokens of a choice.", buckets=LATENCY_BUCKETS)
PROMPT_TOKENS = Counter("vlmesh_prompt_tokens", "Prompt tokens of accepted requests, those of images included.")
OUTPUT_TOKENS = Counter("vlmesh_output_tokens", "Tokens generated.")
FINISHED = Counter("vlmesh_finished_choices", "Choices that ran to their end.", ["finish_reason"])
RESUBMISSIONS = Counter("vlmesh_resubmissions", "Times that a choice was submitted again after a loss.")
PHASE_SECONDS = Counter("vlmesh_request_phase_seconds", "Where the time of ended requests went.", ["phase"])
ADAPTER_REQUESTS = Counter("vlmesh_adapter_requests", "Ended requests for each LoRA adapter.", ["adapter"])
OPEN_REQUESTS = Gauge("vlmesh_open_requests", "Completion requests under way.")


class _MeshCollector(Collector):
    def __init__(self, mesh: pb.Mesh) -> None:
        self._mesh = mesh

    def collect(self) -> Iterator[Metric]:
        yield from load_metrics("vlmesh_mesh", self._mesh.load)
        busy = CounterMetricFamily("vlmesh_mesh_stage_busy_seconds", "Time spent computing steps.", labels=["stage"])
        for member in self._mesh.members:
            if member.stage.HasField("layers") and member.stage.epoch == self._mesh.epoch:
                busy.add_metric([str(member.stage.index)], member.stage.busy_seconds)
        yield busy
        usable = GaugeMetricFamily("vlmesh_mesh_adapter_ready", "1 if the pipeline can apply it.", labels=["adapter"])
        for adapter in self._mesh.adapters:
            usable.add_metric([adapter.name], int(not (adapter.unavailable or self._mesh.unavailable)))
        yield usable


def exposition(mesh: pb.Mesh | None) -> bytes:
    """With a summary of the mesh, for those who scrape the gateway alone."""
    return generate_latest() + (generate_latest(_MeshCollector(mesh)) if mesh else b"")
