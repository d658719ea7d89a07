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
_MOST_WORKERS = 6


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
    workers = min(len(os.sched_getaffinity(0)) // 2, _MOST_WORKERS) if job.on_gpu else 0
    options = (
        f"-m cuda -q -n {workers} --timeout 150 --tb short --show-capture stderr --durations 5 -p no:cacheprovider"
    )
    tally = _Tally()
    status = pytest.main([*options.split(), *map(str, files)], [tally])
    job.record("tests", **tally.counts)
    if job.on_gpu and not tally.counts["passed"]:
        sys.exit("the driver has a GPU, but no test ran on it")
    sys.exit(status)
