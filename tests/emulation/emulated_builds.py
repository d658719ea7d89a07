"""A pytest plug-in: the builds in $EMULATED_BUILDS become the only ones, on a CPU that claims to run them."""

import os
from pathlib import Path

from vlmesh import kernels
from vlmesh.common import host

_builds = {path.stem: path for path in Path(os.environ["EMULATED_BUILDS"]).glob("*.so")}
_flags = frozenset().union(*(kernels.NEEDED_FLAGS[name] for name in _builds))
kernels.library_path = _builds.get
host.cpu_flags = lambda: _flags
assert set(kernels.instruction_sets()) == set(_builds) != set()  # else the tests would all be skipped
