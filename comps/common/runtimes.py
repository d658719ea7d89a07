"""The large libraries that only some models and flags need, and that `make serve` installs only for those."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator

from .errors import VlmeshError

log = logging.getLogger(__name__)

RUNTIMES = ("openvino", "torch", "transformers")
INSTALL_COMMAND = "VLMESH_INSTALL_COMMAND"


def missing(names: Iterable[str] = RUNTIMES) -> list[str]:
    """Those of the names that are runtimes and are not installed."""
    return [name for name in sorted(set(names) & set(RUNTIMES)) if not importlib.util.find_spec(name)]


def require(names: Iterable[str], user: str) -> None:
    """Installs the missing ones if the environment gives a command for that, and else raises."""
    if (lacking := missing(names)) and (command := os.environ.get(INSTALL_COMMAND)):
        log.info("installing %s for %s", " and ".join(lacking), user)
        try:
            subprocess.run([*shlex.split(command), *_requirements(lacking)], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise VlmeshError(f"installing {' and '.join(lacking)} by {INSTALL_COMMAND} failed: {error}") from None
        importlib.invalidate_caches()
    if lacking := missing(lacking):
        raise _not_installed(lacking, user)


@contextlib.contextmanager
def naming_the_missing(user: str) -> Iterator[None]:
    """Words the failure to import a runtime."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in RUNTIMES:
            raise
        raise _not_installed([error.name], user) from None


def _not_installed(names: list[str], user: str) -> VlmeshError:
    command = shlex.join([sys.executable, "-m", "pip", "install", *_requirements(names)])
    return VlmeshError(f"{user} needs {' and '.join(names)}, which this environment lacks: run `{command}`")


def _requirements(names: list[str]) -> list[str]:
    """With the versions that vlmesh's own install asks for."""
    try:
        declared = importlib.metadata.requires("vlmesh") or []
    except importlib.metadata.PackageNotFoundError:  # as in our images
        declared = []
    by_name = {re.split(r"[^\w.-]", line)[0]: line for line in declared}
    return [by_name.get(name, name) for name in names]
