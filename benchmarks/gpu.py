"""The CUDA tests, then the GPU benchmark. With no GPU, the same steps at tiny sizes. See docs/gpu.md."""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from suite.gpu import tables
from suite.gpu.job import Job, read_results
from suite.report import publish
from vlmesh.common import host

# Most important first, each with the seconds after which it is stopped.
STEPS = {"tests": 240, "limits": 60, "mesh": 240, "transformers": 120, "stage": 150, "tower": 90}
STEPS |= {"int4": 120, "experts": 120}
_NEED_WEIGHTS = {"mesh", "stage", "transformers", "int4"}
_WEIGHTS_S, _ALL_S, _TO_STOP_S = 120, 560, 15


def run_step(name: str, job: Job, seconds: float) -> bool:
    """In a process of its own, which leaves the GPU empty. What it prints is also kept beside the results."""
    command = [sys.executable, "-u", __file__, "--in-process", json.dumps([name, vars(job)])]
    started = time.monotonic()
    print(f"\n=== {name}", flush=True)
    with (
        subprocess.Popen(["tee", "-a", Path(job.results, "log.txt")], stdin=subprocess.PIPE) as tee,
        subprocess.Popen(command, stdout=tee.stdin, stderr=tee.stdin) as process,
    ):
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that it ends its mesh, and shows where it was
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TO_STOP_S)
            process.kill()
            tee.terminate()  # a process that the step left may hold the pipe
    print(f"=== {name} {'FAILED' if process.returncode else 'ended'} after {time.monotonic() - started:.0f} s")
    return not process.returncode


def run_steps(names: list[str], job: Job) -> list[str]:
    """Gives those that failed, or that there was no time for."""
    deadline, failed = time.monotonic() + _ALL_S, []

    def passes(name: str, seconds: float) -> bool:
        left = deadline - time.monotonic()
        return left > 0 and run_step(name, job, min(seconds, left))

    for name in names:
        ready = name not in _NEED_WEIGHTS or job.has_weights or passes("weights", _WEIGHTS_S)
        if not (ready and passes(name, STEPS[name])):
            failed.append(name)
    return failed


def scratch() -> tempfile.TemporaryDirectory[str]:
    """In memory where there is room, since a disk may take minutes over 16 GB."""
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 32e9
    return tempfile.TemporaryDirectory(prefix="vlmesh-", dir="/dev/shm" if roomy else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"Any of {', '.join(STEPS)}. Default: all.")
    parser.add_argument("--results", default="gpu-results", help="The folder that results and log are added to.")
    parser.add_argument("--weights", help="A folder in which to keep the random checkpoint for later runs.")
    parser.add_argument("--flags", default="", help="More flags for `vlmesh serve`. Such results are not published.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--publish", nargs="+", metavar="FOLDER", help="Only write these results into the docs.")
    parser.add_argument("--in-process", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}")
    if arguments.in_process:
        name, fields = json.loads(arguments.in_process)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        host.forbid_spinning()
        importlib.import_module(f"suite.gpu.{name}_step").run(Job(**fields))
    elif arguments.publish:
        results = read_results(*arguments.publish)
        if not results or any(result["tiny"] or result["flags"] for result in results.values()):
            sys.exit("only results from a GPU, with default flags, are published")
        publish("gpu", tables.section(results), dry_run=False)
    else:
        os.makedirs(arguments.results, exist_ok=True)
        with scratch() as folder:
            job = Job(arguments.results, arguments.weights or folder, arguments.rounds, arguments.flags)
            failed = run_steps(arguments.steps or list(STEPS), job)
        print("\n" + tables.section(read_results(job.results)).markdown())
        sys.exit(f"failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
