"""The stage alone, with --quantization int4."""

from .job import Job
from .stage_step import measure


def run(job: Job) -> None:
    measure(job, "int4", quantization="int4")
