"""How a command line becomes settings."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from vlmesh import __version__
from vlmesh.cli import dispatch
from vlmesh.cli.flags import Parser, flag
from vlmesh.common.ending import exit_status


def read(line):
    name, *words = shlex.split(line)
    command = dispatch.COMMANDS[name]
    return Parser(name, command.text, command.settings, command.shorthand, command.operands).read(words)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["vlmesh", *shlex.split(line)])
        try:
            status = exit_status(lambda: dispatch.run_command(*sys.argv[1:]))
        except SystemExit as ended:
            status = ended.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("serve --port 1 a/b --host h", "model", "a/b"),
        ("serve a/b --model a/b", "model", "a/b"),
        ("serve --no-enable-prefix-caching", "enable_prefix_caching", False),
        ("serve --enforce-eager a/b", "enforce_eager", True),
        ("serve --api-key -starts-with-a-dash", "api_key", "-starts-with-a-dash"),
        ("serve --swap-space -1e3", "swap_space", -1000),
        ("plan --memory 1 --memory 2,3", "memory", (2 << 30, 3 << 30)),
        ("plan --json", "json_", True),
        ("plan -pp 3 a/b", "pipeline_parallel_size", 3),
        ("serve a/b -tp=2", "tensor_parallel_size", 2),
        ("serve -q int8", "quantization", "int8"),
        ("serve --tensor_parallel_size 2", "tensor_parallel_size", 2),
        ("serve --max-model-len 32k", "max_model_len", 32000),
        ("serve --max-model-len 1.5K", "max_model_len", 1536),
        ("serve --max-model-len -1", "max_model_len", None),
        ("""serve --limit-mm-per-prompt '{"image":4,"video":0,"audio":0}'""", "limit_mm_per_prompt", "image=4,video=0"),
        ("serve --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 1", "limit_mm_per_prompt", "image=2,video=1"),
        ("serve --limit-mm-per-prompt image=7", "limit_mm_per_prompt", "image=7,video=1000"),
        ("serve --limit-mm-per-prompt.video 0", "limit_mm_per_prompt", "image=1000,video=0"),
        ("serve --dtype half", "dtype", "float16"),
        ("serve --enforce-eager --no-enforce-eager", "enforce_eager", False),
        ("serve --served-model-name x a/b", "model", "a/b"),
        ("serve a/b --served-model-name x y --port 1", "served_model_name", ["x", "y"]),
        ("chat --system -h", "system", "-h"),
        ("bench --seed -3", "seed", -3),
        ("batch -", "input", Path("-")),
        ("chat -- --image", "prompt", "--image"),
        ("chat --system null", "system", "null"),
        ("chat --system None", "system", "None"),
        ("chat --prompt=a=b", "prompt", "a=b"),
        ("chat --image a,b hi --image null", "image", [Path("a,b"), Path("null")]),
        ("""swap --env A=1,2 --env 'B={"a": [1]}'""", "env", ["A=1,2", 'B={"a": [1]}']),
    ],
)
def test_a_value_arrives_as_it_was_typed(line, name, value):
    assert getattr(read(line)[0], name) == value


def test_a_usual_command_line_of_vllm():
    settings, _ = read(
        "serve Qwen/Qwen3-VL-8B-Thinking --host 0.0.0.0 --port 8001 -tp 2 -pp 2 --dtype bfloat16 --max-model-len 32K "
        "--gpu-memory-utilization 0.95 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
        "--limit-mm-per-prompt.image 4 --trust-remote-code --async-scheduling --mm-encoder-tp-mode data --seed 0 "
        "--no-enable-chunked-prefill --disable-log-stats --served-model-name qwen --enable-prompt-tokens-details "
        "--chat-template-content-format openai --enable-expert-parallel --compilation-config.cudagraph_mode PIECEWISE"
    )
    assert (settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.max_model_len) == (2, 2, 32768)
    assert (settings.tool_call_parser, settings.reasoning_parser) == ("hermes", "qwen3")


def test_operands_may_stand_between_flags():
    settings, operands = read("conformance --timeout 3 gateway --output json host:1")
    assert (settings.timeout, settings.output, operands) == (3, "json", ["gateway", "host:1"])


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("plan --max-num-s 3", 2, "No such option: --max-num-s (did you mean --max-num-seqs"),
        ("plan --LLM_MODEL_ID a/b", 2, "No such option"),
        ("serve --default-mm-loras x", 2, "--default-mm-loras (give the adapter"),
        ("serve -dp 2", 2, "-dp (start a mesh for each replica)"),
        ("status -tp 2", 2, "No such option: -tp"),
        ("plan --dtype", 2, "--dtype"),
        ("plan a b", 2, "unrecognized arguments: b"),
        ("plan a --model b", 1, "two values were given: a and --model b"),
        ("conformance gateway", 2, "ADDRESS"),
        ("plam", 2, "No such command: plam (did you mean plan?)"),
    ],
)
def test_a_mistake_gets_one_line_and_its_status(run, line, status, cause):
    got, said = run(line)
    assert (got, said.count("\n")) == (status, 1)
    assert said.startswith("vlmesh: error: ") and cause in said


@pytest.mark.parametrize("words", ["--api-kye hunter2", "--api-kye=hunter2", "'--api-kye=a hunter2'", "-khunter2"])
def test_a_mistyped_flag_does_not_show_its_value(run, words):
    status, said = run(f"plan {words}")
    assert status == 2 and "hunter2" not in said


@pytest.mark.parametrize("name", dispatch.COMMANDS)
def test_help_lists_every_command_and_every_flag(run, name):
    assert f"\n  {name} " in run("")[1]
    status, said = run(f"{name} --help")
    assert status == 0
    assert set(map(flag, dispatch.COMMANDS[name].settings.model_fields)) <= set(said.replace(",", " ").split())


def test_help_shows_choices_and_defaults(run):
    said = " ".join(run("serve --help")[1].split())
    for text in (
        "--quantization {int8,int4,awq,",
        "--max-body-size SIZE Larger requests get status 413. Default: 64.0MiB.",
    ):
        assert text in said
    assert run("--version") == (0, f"vlmesh {__version__}\n")


def test_help_starts_with_five_flags_and_groups_the_rest(run):
    assert run("-h") == run("--help")
    status, said = run("serve -h")
    sections = {part.partition(":\n")[0]: re.findall(r"^  (--[\w-]+)", part, re.M) for part in said.split("\n\n")}
    headings = [heading for heading, flags in sections.items() if flags and flags != ["--help"]]
    assert status == 0 and len(headings) > 5
    assert sections[headings[0]] == [
        "--port",
        "--host",
        "--max-model-len",
        "--quantization",
        "--pipeline-parallel-size",
    ]
    assert "--mesh-token" in sections["security"] and "--trust-remote-code" in sections[headings[-1]]


def test_no_commands_libraries_are_imported_before_it_runs():
    code = "import sys, vlmesh.cli.dispatch; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numpy", "grpc", "fastapi", "redis", "httpx2", "rich", "docker"} & set(loaded.split())


@pytest.mark.parametrize("name", dispatch.COMMANDS)
def test_every_command_leads_to_a_module_that_runs_it(name):
    assert callable(dispatch._import(name).run)
