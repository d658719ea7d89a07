import pytest

from support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tiny_vlm):
    """The tiny vision model with four stages, of both back ends. Each test starts the scheduler that it needs."""
    with Cluster(tiny_vlm, ["openvino", "torch", "openvino", "openvino"]) as cluster:
        yield cluster


@pytest.fixture(params=["", "--steps-in-flight 4"], ids=["default", "4 in flight"])
def flight(request):
    return request.param
