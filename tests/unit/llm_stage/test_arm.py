"""The choice of back end on ARM. Only the CPU's name is changed: no ARM code runs."""

import platform

import pytest

from support.paths import GOLDEN
from vlmesh.cli.commands.plan import make_report
from vlmesh.cli.settings import PlanSettings
from vlmesh.common import host
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model

INT8_IR = GOLDEN / "openvino-int8-2026"


@pytest.fixture(autouse=True, params=["aarch64", "arm64"])
def _on_arm(request, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: request.param)


def backends(folder, **flags):
    """What a stage takes, and what `plan` and `serve` take for it."""
    model = open_model(str(folder))[1]
    planned = make_report(PlanSettings(**flags), model)["stages"]
    return {set_up(StageSettings(**flags), (), model).backend, *(stage["backend"] for stage in planned)}


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_the_default_is_torch(tiny_text, dtype):
    assert backends(tiny_text, dtype=dtype) == backends(INT8_IR, dtype=dtype) == {"torch"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"backend": "openvino"}, "on ARM its paged attention needs"),
        ({"backend": "openvino", "dtype": "float32"}, "on ARM its paged attention needs"),
        ({"backend": "openvino", "quantization": "int8"}, "on ARM its paged attention needs"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_before_weights_are_read(tiny_text, flags, cause):
    with pytest.raises(VlmeshError, match=cause):
        set_up(StageSettings(**flags), (), open_model(str(tiny_text))[1])
    with pytest.raises(VlmeshError, match=cause):
        backends(tiny_text, **flags)


def test_with_sve_openvino_can_be_chosen_at_float32_only(tiny_text, monkeypatch):
    monkeypatch.setattr(host, "has_sve", lambda: True)
    assert backends(tiny_text, backend="openvino", dtype="float32") == {"openvino"}
    assert backends(tiny_text, dtype="float32") == {"torch"}
    with pytest.raises(VlmeshError, match="--dtype float32"):
        backends(tiny_text, backend="openvino")
