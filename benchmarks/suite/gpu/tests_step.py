"""The tests marked `cuda`. With no GPU they are collected, and skip."""

import collections
import os
import re
import sys
from pathlib import Path

import pytest

from .job import Job

_TESTS = Path(__file__).resolve().parents[3] / "tests"
_MAY_BE_MARKED = re.compile(r"mark\.cuda|support\.gpu")
_FIRST = ["triton_kernels", "device_sampling", "fused", "parallel", "look_ahead", "torch_backend"]
"""What the benchmark's model needs, in case the step is stopped. The other files follow."""

_MOST_WORKERS = 12  # they spend most of their time compiling kernels


class _Tally:
    def __init__(self) -> None:
        self.counts = collections.Counter[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:  # at once, since the run may be stopped before its summary
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", flush=True)


def run(job: Job) -> None:
    # Other files may import what the machine lacks.
    files = [path for path in sorted(_TESTS.rglob("test_*.py")) if _MAY_BE_MARKED.search(path.read_text())]
    places = {f"test_{name}": place for place, name in enumerate(_FIRST)}
    files.sort(key=lambda path: places.get(path.stem, len(places)))
    workers = min(len(os.sched_getaffinity(0)) * 3 // 4, _MOST_WORKERS) if job.on_gpu else 0
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # else each worker would take all cores
    options = f"-m cuda -q -n {workers} --maxschedchunk 2 --timeout 150 -p no:cacheprovider"
    options += " --tb short --show-capture stderr --durations 5"
    tally = _Tally()
    status = pytest.main([*options.split(), *map(str, files)], [tally])
    job.record("tests", **tally.counts)
    if job.on_gpu and not tally.counts["passed"]:
        sys.exit("the driver has a GPU, but no test ran on it")
    sys.exit(status)
