"""The life of a tensor-parallel rank's process."""

import contextlib
import subprocess
import sys
import tempfile

import psutil
import pytest

from support.mesh import running, wait_for
from support.stages import Stages, other_ranks
from vlmesh.llm_stage.backends import import_backend

STAGE = """
import sys
from vlmesh.llm_stage.backends.base import BackendConfig
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.precision import Wanted
from vlmesh.llm_stage.runner import Runner
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model

if __name__ == "__main__":
    checkpoint, model = open_model(sys.argv[1])
    precision = BACKENDS["torch"].precision(Wanted("float32"))
    config = BackendConfig(model.decoder, range(1), 32, precision, 1, ("cpu",) * 2, model=sys.argv[1])
    runner = Runner("torch", config, StageWeights(checkpoint, model, range(1), 0, 2))
    print("loaded", flush=True)
    sys.stdin.read()
else:
    import tqdm

    load = StageWeights.__init__
    StageWeights.__init__ = lambda *arguments: (tqdm.tqdm.get_lock(), load(*arguments))[1]  # as a download does
"""


@pytest.mark.parametrize("killed_too", [False, True])
def test_a_rank_ignores_the_current_folder_and_ends_quietly_with_a_killed_stage(tiny_text, tmp_path, killed_too):
    script, folder = tmp_path / "stage.py", tmp_path / "current"
    script.write_text(STAGE)
    folder.mkdir()
    (folder / "pickle.py").write_text("raise SystemExit('shadowed')")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, script, tiny_text], cwd=folder, text=True, **pipes) as stage:
        assert stage.stdout.readline() == "loaded\n", stage.stderr.read()
        children = psutil.Process(stage.pid).children()
        (rank,) = other_ranks(stage.pid)
        listeners = [link for link in rank.net_connections() if link.status == psutil.CONN_LISTEN]
        if killed_too:
            rank.kill()
        stage.kill()
        wait_for(lambda: not running(children), "the stage's children to end")
        log = stage.stderr.read()
    assert "Traceback" not in log and "leaked" not in log
    assert {link.laddr.ip for link in listeners} <= {"127.0.0.1", "::1"}


def test_a_rank_starts_although_the_current_folder_cannot_be_entered(tiny_text, tmp_path, monkeypatch):
    (folder := tmp_path / "current").mkdir()
    monkeypatch.chdir(folder)
    import_backend("torch", 2)
    folder.rmdir()  # a folder without permissions would not stop root
    with contextlib.closing(Stages(tiny_text, ["torch"], [4], devices=("cpu",) * 2)) as stages:
        assert not stages.runners[0].backend.failure(60)


def test_the_ranks_store_lives_as_long_as_their_group(tiny_text, tmp_path, monkeypatch):
    """NCCL's monitor polls it. gloo has none, and would not notice."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with contextlib.closing(stages := Stages(tiny_text, ["torch"], [4], devices=("cpu",) * 2)):
        assert list(tmp_path.glob("vlmesh-*/store"))
    assert stages.runners and not list(tmp_path.glob("vlmesh-*"))


def test_a_rank_that_is_frozen_or_dead_is_named(tiny_text):
    with contextlib.closing(Stages(tiny_text, ["torch"], [4], devices=("cpu",) * 2)) as stages:
        ranks, (rank,) = stages.runners[0].backend, other_ranks()
        rank.suspend()
        wait_for(lambda: ranks.failure(1) == f"rank 1 (pid {rank.pid}) was silent for 1 s", "its silence")
        rank.resume()
        wait_for(lambda: not ranks.failure(1), "its heartbeat")
        rank.kill()
        wait_for(lambda: ranks.failure(60) == f"rank 1 (pid {rank.pid}) ended with status -9", "its end")
