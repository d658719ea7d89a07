import os

import pytest

from vlmesh.common import devices


@pytest.mark.parametrize(("version", "is_set"), [("2.11.0+cu130", False), ("2.16.0", True), ("3.0.0a0+git1", True)])
def test_only_a_torch_that_knows_the_allocators_key_gets_it(monkeypatch, version, is_set):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices.metadata, "version", lambda name: version)
    devices.pin_exact_sizes()
    assert ("PYTORCH_ALLOC_CONF" in os.environ) == is_set
