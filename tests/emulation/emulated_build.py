"""A pytest plug-in: the library at $EMULATED_BUILD becomes the only build, on a CPU that claims to run it."""

import os
from pathlib import Path

from vlmesh import kernels
from vlmesh.common import host

_library = Path(os.environ["EMULATED_BUILD"])
kernels.library_path = {_library.stem: _library}.get
host.cpu_flags = lambda: frozenset(kernels.NEEDED_FLAGS[_library.stem])
assert kernels.instruction_sets() == [_library.stem]  # else the tests would all be skipped
