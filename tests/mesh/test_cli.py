import json
import os
import signal
import socket
from pathlib import Path

import pytest

from support.mesh import running, serve, vlmesh, wait_for
from support.pictures import noise, user
from vlmesh.common.rpc.network import free_port


def test_serve_shows_its_map_and_ctrl_c_leaves_no_process(tiny_text):
    with serve(
        tiny_text, "--enforce-eager --trust-remote-code --quantization int8", env={"VLMESH_MAX_MODEL_LEN": "99"}
    ) as api:
        mesh, log = api.describe(), api.process.log
        assert mesh["max_model_len"] == 99
        assert Path(mesh["store"].removeprefix("unix://")).parent.stat().st_mode & 0o077 == 0
        assert api.redis_process()
        assert len(api.children) == 6
        for text in ("--trust-remote-code: No effect", "is serving", "llm-stage 1", "0:2", f"curl {api.url}/v1/chat"):
            assert text in log
        os.killpg(api.process.popen.pid, signal.SIGINT)  # as a terminal does
        assert api.process.popen.wait(60) == 0
        assert not running(api.children)
        assert "Traceback" not in api.process.log


def test_without_redis_the_store_is_in_memory_and_children_die_with_serve(tiny_text, tmp_path):
    with serve(tiny_text, "--pipeline-parallel-size 1", env={"PATH": str(tmp_path)}) as api:
        assert api.describe()["store"] == "memory"
        assert api.complete("hello")["usage"]["completion_tokens"] == 8
        api.process.popen.kill()
        wait_for(lambda: not running(api.children), "the children to end")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pipeline-parallel-size 0", "--pipeline-parallel-size 0: it should be greater than or equal to 1"),
        ("--pipeline-parallel-size 5", "more than the model's 4 layers"),
        ("--backend openvino,torch --pipeline-parallel-size 3", "2 back ends for 3 stages"),
        ("--backend openvino --quantization int4", "needs the native or the torch back end"),
        ("--tensor-parallel-size 3", "these sizes do: 1, 2, 4"),
        ("--memory 0.1,0.1", "the model does not fit 2 stage(s)"),
        ("--kv-cache-memory 64KiB --max-model-len 4000", "--max-model-len 4000 does not fit"),
        ("--layer-split 1,1", "covers 2 layers"),
        ("--max-model-len 9000", "limit of 8192"),
        ("--kv-cache-memory lots", "--kv-cache-memory lots"),
        ("--dtype int3", "--dtype int3"),
        ("--chat-template missing.jinja", "no file missing.jinja"),
        ("--no-such-flag", "No such option"),
    ],
)
def test_an_impossible_flag_gets_one_line(tiny_text, flags, cause):
    result = vlmesh("serve", tiny_text, "--port", 0, *flags.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert line.startswith("vlmesh: error: ")
    assert cause in line


def test_other_mistakes_get_one_line(tiny_text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["serve", tiny_text, "--port", taken.getsockname()[1]], "Address already in use"),
            (["serve", tmp_path / "nothing", "--port", 0], "there is no folder"),
            (["serve", tmp_path, "--port", 0], "no config.json"),
            (["chat", "--image", tmp_path / "a.png", "what"], "cannot read"),
            (["status", "--url", f"127.0.0.1:{free_port()}"], "is the server running?"),
        ):
            result = vlmesh(*arguments)
            (line,) = result.stderr.splitlines()
            assert result.returncode == 1
            assert cause in line


def test_chat_status_and_bench(cluster, tmp_path):
    api = cluster.schedule(2)
    picture = noise(70, 50, 12)
    picture.save(path := tmp_path / "my picture.png")
    expected = api.chat([user(picture, "what", detail="auto")], ignore_eos=False)["choices"][0]["message"]["content"]
    for arguments, stdin in ((["what"], ""), ([], "\ufeffwhat\r\n")):
        result = vlmesh("chat", "--url", api.url, "--image", path, "--max-tokens", 8, *arguments, stdin=stdin)
        assert "".join(filter(str.isprintable, result.stdout)) == "".join(filter(str.isprintable, expected.lstrip()))

    table = vlmesh("status", env={"VLMESH_URL": f"{api.url}/v1"}).stdout
    assert all(member["address"] in table for member in api.describe()["members"])

    for endpoint in ("chat", "completions"):
        flags = f"--clients 3 --requests 5 --output-tokens 9 --endpoint {endpoint} --output json"
        report = json.loads(vlmesh("bench", "--url", api.url, *flags.split()).stdout)
        assert (report["completed"], report["failed"], report["output_tokens"]) == (5, 0, 45)
        assert report["prompt_tokens"] >= 5 * 128
    assert "404" in vlmesh("bench", "--url", api.url, "--model", "other").stderr
