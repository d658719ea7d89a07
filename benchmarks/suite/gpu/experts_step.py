"""The stage alone, on a mixture of experts."""

import dataclasses
import tempfile
from pathlib import Path

from .job import MIXTURES, Job
from .stage_step import measure
from .weights_step import write_checkpoint


def run(job: Job) -> None:
    Path(job.weights).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=job.weights) as folder:
        write_checkpoint(Path(folder), MIXTURES[job.sizes], job.device)
        measure(dataclasses.replace(job, weights=folder), "experts")
