"""The Docker command line and Compose, for tests."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"


def run(*command, env=None, **options):
    """The output of a command that must succeed."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert done.returncode == 0, f"{' '.join(words)} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def as_root(*command, **options):
    return run(*([] if os.geteuid() == 0 else ["sudo", "-n"]), *command, **options)


def conda_install(prefix, *arguments):
    assert shutil.which("micromamba"), f"install micromamba, which the tests use to get {arguments[-1]}"
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *arguments)


@contextlib.contextmanager
def one_at_a_time(name):
    """Keeps two test runs from making the same tool at once."""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def compose_command():
    """`docker compose`, or the same program from conda-forge where Docker lacks the plug-in."""
    if succeeds("docker", "compose", "version"):
        return ("docker", "compose")
    program = TOOLS / "compose" / "bin" / "docker-compose"
    with one_at_a_time("compose"):
        if not program.exists():
            conda_install(TOOLS / "compose", "docker-compose>=2.24")
    return (str(program),)
