"""Tensor and pipeline parallelism, on one host and on two."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest

from support import families, faults, tiny
from support.golden_mesh import ENV, TOKEN, check_golden
from support.internvl import GOLDENS, tiny_40b
from support.mesh import Process, running, serve, token_ids, vlmesh, wait_for
from support.pictures import noise, user
from support.stages import other_ranks
from vlmesh.common.rpc.network import free_port

FLAGS = "--dtype float32 --skip-tokenizer-init --max-num-batched-tokens 24"

each_golden = pytest.mark.parametrize("golden", GOLDENS, ids=lambda path: path.name)


def check_ranks_are_replaced(api):
    ask = functools.partial(api.complete, [5, 6], temperature=1, seed=1, max_tokens=40)
    expected = token_ids(ask())
    for fault, cause in ((psutil.Process.kill, "ended with status"), (psutil.Process.suspend, "was silent")):
        (rank,) = other_ranks(api.members("llm-stage")[0]["pid"])
        fault(rank)
        assert token_ids(ask()) == expected
        assert f"rank 1 (pid {rank.pid}) {cause}" in api.process.log
        assert not running([rank])


@each_golden
@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (1, 2), (1, 4), (2, 1), (2, 2)])
def test_the_publishers_tokens_come_out_of_the_mesh(golden, ranks, stages):
    flags = f"{FLAGS} --tensor-parallel-size {ranks} --pipeline-parallel-size {stages} --failure-timeout 4"
    with serve(golden, flags, ENV) as api:
        assert [member["devices"] for member in api.members("llm-stage")] == [["cpu"] * ranks] * stages
        check_golden(api, golden)
        if (ranks, stages, golden) == (2, 1, GOLDENS[0]):
            check_ranks_are_replaced(api)
    wait_for(lambda: not running(api.children), "all ranks to end")


@pytest.fixture
def second_host():
    """A network namespace at the end of a veth pair: our address, its address, and how to run a command there."""
    if os.geteuid() or not shutil.which("ip"):
        assert not os.environ.get("CI"), "CI must run this test"
        pytest.skip("a network namespace needs root and iproute2")
    name, network = f"vlm{os.getpid()}", f"198.18.{os.getpid() % 256}"

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    ip(f"netns add {name}")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"netns delete {name}")
        ip(f"link add {name} type veth peer name eth0 netns {name}")
        stack.callback(ip, f"link delete {name}")
        for command in (f"address add {network}.1/30 dev {name}", f"link set {name} up"):
            ip(command)
        for command in (f"address add {network}.2/30 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name} {command}")
        yield f"{network}.1", f"{network}.2", [shutil.which("ip"), "netns", "exec", name]


@contextlib.contextmanager
def on_two_hosts(model, flags, second_host):
    here, _, prefix = second_host
    flags += f" --nnodes 2 --advertise-host {here} --scheduler-port {free_port()}"
    with contextlib.ExitStack() as stack:

        def join(process):
            command = wait_for(lambda: re.search(r"^  vlmesh (join .*)\n", process.log, re.MULTILINE), "the command")
            stack.enter_context(Process(*shlex.split(command[1]), env=ENV, prefix=prefix))

        yield stack.enter_context(serve(model, flags, ENV, join))


@each_golden
def test_two_ranks_on_each_of_two_hosts(golden, second_host):
    """The encoder that plays the recorded embeddings has no TLS."""
    there = second_host[1]
    with on_two_hosts(golden, f"{FLAGS} --tensor-parallel-size 2 --tls off", second_host) as api:
        assert [member["address"].split(":")[0] for member in api.members("llm-stage")] == ["127.0.0.1", there]
        assert TOKEN not in api.process.log
        check_golden(api, golden)


@pytest.mark.slow
def test_two_hosts_mirror_each_other(tiny_vlm, second_host):
    """The stage that starts again is the next mirror, and in the end the second host calls the first one's encoder."""
    here, there, _ = second_host
    with on_two_hosts(tiny_vlm, f"{faults.FLAGS} --spare-stages 1", second_host) as api:
        mesh = faults.Faults(api, [[user(noise(90, 60), "what is this")]])
        for index, hosts in (1, [here, here, there]), (0, [there, here, here]):
            victim = mesh.settle()[index]
            with mesh.streams():
                os.kill(victim, signal.SIGKILL)
            mesh.check_reuse()
            mesh.settle()
            assert [member["address"].split(":")[0] for member in api.members("llm-stage")] == hosts
        assert token_ids(api.chat([user(noise(50, 50), "and this")]))


def test_a_host_needs_the_token_that_serve_made_and_nothing_crosses_in_the_clear(tiny_text):
    flags = f"--nnodes 2 --advertise-host 127.0.0.1 --scheduler-port {free_port()} --skip-tokenizer-init"
    flags += " --enforce-eager"
    with contextlib.ExitStack() as stack:

        def join(process):
            found = wait_for(lambda: re.search(r"content of (\S+)\n.*\n\n  vlmesh (.*)\n", process.log), "the command")
            stranger = vlmesh(*shlex.split(found[2]), env={"VLMESH_MESH_TOKEN": "a-guess"})
            assert stranger.returncode == 1
            assert "the mesh token is missing or wrong" in stranger.stderr.splitlines()[-1]
            assert Path(found[1]).stat().st_mode & 0o077 == 0
            stack.enter_context(Process(*shlex.split(found[2]), env={"VLMESH_MESH_TOKEN": Path(found[1]).read_text()}))

        api = stack.enter_context(serve(tiny_text, flags, while_starting=join))
        assert len(token_ids(api.complete([50]))) == 8
        for member in api.members("scheduler") + api.members("llm-stage"):
            with grpc.insecure_channel(member["address"]) as channel, pytest.raises(grpc.RpcError):
                channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10)


def test_a_vllm_command_line_runs_as_it_stands(tmp_path):
    flags = (
        "--tensor-parallel-size 1 --pipeline-parallel-size 5 --dtype bfloat16 --gpu-memory-utilization 0.9 "
        "--max-model-len 100 --enforce-eager --trust-remote-code --tokenizer-mode auto --cpu-offload-gb 10"
    )
    with serve(tiny_40b(tmp_path), flags) as api:
        brief = {"role": "system", "content": "hi"}
        assert len(token_ids(api.chat([brief, user("hello")]))) == 8
        response = api.http.post("/v1/chat/completions", json={"messages": [brief, user(noise(50, 50), detail="low")]})
        assert response.status_code == 400
        assert re.search(r"length is 100 tokens, but the prompt has \d+ \(256 of them", response.text)
        assert "--cpu-offload-gb has no effect" in api.process.log


@pytest.mark.slow
def test_a_middle_stage_never_holds_the_large_tensors(tmp_path):
    """Embedding and head take 256 MB each, far more than all else by which the stages could differ."""
    tiny.llama(tmp_path, vocab_size=1_000_000, max_position_embeddings=2048)
    flags = "--pipeline-parallel-size 3 --memory 1.2 --max-num-seqs 4 --dtype float32 --skip-tokenizer-init"
    with serve(tmp_path, flags) as api:
        assert api.complete(list(range(2047)), max_tokens=1)["usage"]["total_tokens"] == 2048
        stages = api.members("llm-stage")
        statuses = [Path(f"/proc/{stage['pid']}/status").read_text() for stage in stages]
    first, middle, last = peaks = [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]
    assert stages[1]["weight_bytes"] < 1e6 < 256e6 < min(stages[0]["weight_bytes"], stages[2]["weight_bytes"])
    assert middle < min(first, last) - 200e6
    assert all(peak <= stage["memory_bytes"] for peak, stage in zip(peaks, stages, strict=True))
    plan = json.loads(vlmesh("plan", tmp_path, *flags.split(), "--json").stdout)
    for key in ("layers", "kv_cache_bytes", "memory_bytes"):
        assert [stage[key] for stage in plan["stages"]] == [stage[key] for stage in stages]


@pytest.mark.cuda
@each_golden
def test_the_publishers_tokens_on_a_gpu(golden):
    with serve(golden, f"{FLAGS} --gpu-memory-utilization 0.3", ENV) as api:
        assert all(member["devices"][0].startswith("cuda") for member in api.members("llm-stage"))
        check_golden(api, golden)
        assert not any(stage["fallbacks"] for stage in api.members("llm-stage"))


@pytest.mark.cuda
def test_the_encoder_on_a_gpu(tmp_path):
    """Of a family whose processor needs no torchvision."""
    folder, messages = families.save(tmp_path, "gemma3"), [user(noise(300, 200), "what", detail="auto")]
    with serve(folder, "--dtype float32 --gpu-memory-utilization 0.3") as api:
        answer, expected = api.chat(messages, logprobs=True), families.Oracle(folder).answer(messages)
        assert token_ids(answer) == expected.token_ids
        logprobs = [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]
        assert logprobs == pytest.approx(expected.logprobs.amax(1).tolist(), abs=1e-4)
        assert not any(stage["fallbacks"] for stage in api.members("llm-stage"))
