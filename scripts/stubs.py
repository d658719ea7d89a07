"""Writes the gRPC stubs in comps/v1 from proto/. With --check, fails if they are out of date."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "comps" / "v1"


def generate() -> dict[str, str]:
    sources = sorted(str(path) for path in (ROOT / "proto").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, *sources]):
            sys.exit("protoc failed")
        files = {path.name: path.read_text() for path in Path(out, "vlmesh", "v1").iterdir()}
    # mypy knows the package by its folder's name, so the type stubs must not spell "vlmesh".
    return {
        name: text.replace("from vlmesh.v1 import", "from . import") if name.endswith(".pyi") else text
        for name, text in files.items()
        if not name.endswith("_grpc.py") or "Servicer" in text
    }


def main() -> None:
    wanted = generate()
    present = {path.name: path.read_text() for path in TARGET.glob("*_pb2*.py*")}
    stale = sorted(name for name in wanted.keys() | present.keys() if wanted.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date, run `make stubs`: {', '.join(stale)}")
    for name in stale:
        if name in wanted:
            (TARGET / name).write_text(wanted[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
