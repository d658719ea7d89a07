"""The ways to have vlmesh: this checkout, with or without the large runtimes, a wheel of it, and the release."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from venv import EnvBuilder

from packaging.requirements import Requirement

from vlmesh.common.runtimes import RUNTIMES

from .engine import run
from .environments import UV, made_once
from .paths import ROOT

RELEASED = "5a8dfd6"


@dataclass(frozen=True)
class Install:
    python: Path
    package: Path
    search_path: tuple[str, ...] = ()

    @property
    def command(self):
        return [self.python.with_name("vlmesh")]

    def environment(self, *folders):
        return {"PYTHONPATH": os.pathsep.join([*map(str, folders), *self.search_path])}


def checkout():
    return Install(Path(sys.executable), ROOT / "comps", tuple(filter(None, [os.environ.get("PYTHONPATH")])))


def light(folder):
    """What `make serve` starts from, as links to the packages of the tests' environment."""
    EnvBuilder(symlinks=True).create(folder)
    (site,) = folder.glob("lib/*/site-packages")
    wanted = [Requirement(line) for line in importlib.metadata.requires("vlmesh")]
    seen, names = set(), set()
    while wanted:
        requirement = wanted.pop()
        if requirement.name in RUNTIMES or str(requirement) in seen:
            continue
        seen.add(str(requirement))
        package = importlib.metadata.distribution(requirement.name)
        names |= {file.parts[0] for file in package.files}
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in {"", *requirement.extras}):
                wanted.append(needed)
    for name in names - {"..", "__pycache__"}:
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    (site / "vlmesh").symlink_to(ROOT / "comps")
    return Install(folder / "bin" / "python", site / "vlmesh")


def wheel(folder, root=ROOT):
    """Built by way of a source archive, as for a release. It borrows the libraries of the tests' environment."""
    source, venv = folder / "source", folder / "venv"
    shutil.copytree(root / "comps", source / "comps", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    run(*UV, "build", "--python", sys.executable, "--no-build-isolation", "--out-dir", folder, source)
    shutil.rmtree(source)
    run(*UV, "venv", "--python", sys.executable, venv)
    run(*UV, "pip", "install", "--python", venv, "--no-deps", "--compile-bytecode", *folder.glob("*.whl"))
    (site,) = venv.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are then not read
    return _installed(venv)


def released():
    """A wheel of the released commit, which needs this repository's history, and httpx beside today's libraries."""

    def make(folder):
        tree = folder / "tree"
        tree.mkdir(parents=True)
        run("git", "-C", ROOT, "archive", "--output", folder / "tree.tar", RELEASED)
        shutil.unpack_archive(folder / "tree.tar", tree)
        python = wheel(folder, tree).python
        run(*UV, "pip", "install", "--python", python, "--constraint", tree / "constraints.txt", "httpx")

    return _installed(made_once("released", RELEASED, lambda folder: make(folder.resolve())) / "venv")


def _installed(venv):
    (package,) = venv.glob("lib/*/site-packages/vlmesh")
    return Install(venv / "bin" / "python", package)
