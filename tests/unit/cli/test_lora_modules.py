"""--lora-modules as vLLM's users type it."""

import json
import os
import re
import shlex
import shutil
import signal

import pytest

from support.adapters import random_adapter
from vlmesh.cli.commands import join, plan, serve, stage_with_encoder
from vlmesh.cli.flags import Parser
from vlmesh.cli.local.launch import Launcher
from vlmesh.cli.local.nodes import join_command
from vlmesh.cli.local.supervisor import Supervisor
from vlmesh.cli.settings import JoinSettings, PairSettings, PlanSettings, ServeSettings
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model

BOTH = {"a": "org/one", "b": "./two three"}
AWKWARD = {"name": "x", "path": "y=z", "a=b, c": "d e=f", "{": "/p"}
VLLM_JSON = [json.dumps({"name": name, "path": path, "base_model_name": "m"}) for name, path in BOTH.items()]


def read(*words, kind=ServeSettings):
    return Parser("serve", "", kind, "model", {}).read(list(map(str, words)))[0]


@pytest.mark.parametrize(
    "line",
    [
        "m --enable-lora --lora-modules a=org/one 'b=./two three' --max-lora-rank 64 --max-loras 2 --lora-dtype auto",
        "--lora-modules a=org/one 'b=./two three' m",
        "--lora_modules=a=org/one --model m --lora-modules 'b=./two three'",
        f"m --served-model-name x y --lora-modules {shlex.join(VLLM_JSON)}",
    ],
)
def test_flags(line):
    settings = read(*shlex.split(line))
    assert (settings.model, settings.lora_modules) == ("m", BOTH)


@pytest.mark.parametrize("text", ["a=org/one b=./two three", "a=org/one,b=./two three", f"[{','.join(VLLM_JSON)}]"])
def test_the_variable(monkeypatch, text):
    monkeypatch.setenv("VLMESH_LORA_MODULES", text)
    assert read().lora_modules == BOTH
    assert read("--lora-modules", "c=~/x").lora_modules == {"c": os.path.expanduser("~/x")}


@pytest.mark.parametrize("text", ["[a=org/one, b=./two three]", f"[{', '.join(VLLM_JSON)}]", json.dumps(BOTH)])
def test_a_config_file(tmp_path, text):
    (tmp_path / "flags.yaml").write_text(f"enable-lora: true\nlora-modules: {text}\n")
    assert read("--config", tmp_path / "flags.yaml").lora_modules == BOTH


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --lora-modules a=x a=y", "two adapters are named a"),
        ("m --lora-modules a=x ./y", r"a=x \./y: expected NAME=PATH"),
        ("m --lora-modules a=", "expected NAME=PATH"),
        ("""m --lora-modules '{"name": "a"}'""", "expected NAME=PATH"),
        ("""m --lora-modules '{"name": "a", "path": "x", "rank": 8}'""", "and not rank"),
        ("m --lora-modules '{name: a}'", "expected NAME=PATH"),
        ("m --lora-modules 'a\tb=x'", "printable"),
        ("m --lora-modules m=x", "m is the model's own name"),
        ("m --served-model-name x y --lora-modules y=x", "y is the model's own name"),
    ],
)
def test_mistakes(line, cause):
    with pytest.raises(VlmeshError, match=cause):
        read(*shlex.split(line))


def test_any_name_reaches_the_stages_of_this_host_and_of_others(tiny_text, monkeypatch):
    entries = [{"name": name, "path": path} for name, path in AWKWARD.items()]
    settings = ServeSettings(lora_modules=entries, nnodes=2, advertise_host="first")
    checkpoint, _ = open_model(str(tiny_text))
    assert read(*shlex.split(join_command(settings, checkpoint, [1], 2))[2:], kind=JoinSettings).lora_modules == AWKWARD

    def start(_, name, command, variables):
        monkeypatch.setenv("VLMESH_LORA_MODULES", variables["VLMESH_LORA_MODULES"])

    Launcher(type("Starter", (), {"start": start})(), checkpoint, settings.model_dump()).start("llm-stage")
    assert StageSettings().lora_modules == AWKWARD


def test_they_reach_a_stage_that_shares_its_container_with_the_encoder(tiny_vlm, tmp_path, monkeypatch):
    def start(_, name, command, variables):
        monkeypatch.setenv("VLMESH_LORA_MODULES", variables["VLMESH_LORA_MODULES"])
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "start", start)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(stage_with_encoder, "configure_logging", lambda *_: None)
    modules = {"a": str(random_adapter(tmp_path, tiny_vlm))}
    stage_with_encoder.run(PairSettings(model=str(tiny_vlm), lora_modules=modules))
    assert StageSettings().lora_modules == modules


def test_serve_names_an_adapter_whose_chat_template_is_not_used(tiny_text, tmp_path, monkeypatch, caplog):
    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "__enter__", stop)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve, "configure_logging", lambda *_: None)
    modules = {name: random_adapter(tmp_path / name, tiny_text) for name in ("none", "same", "other")}
    shutil.copy(tiny_text / "chat_template.jinja", modules["same"])
    (modules["other"] / "chat_template.jinja").write_text("{{ messages }}")
    serve.run(ServeSettings(model=str(tiny_text), port=0, lora_modules=modules))
    assert re.findall(r"adapter (\w+) has another chat template", caplog.text) == ["other"]


@pytest.mark.parametrize(("command", "kind"), [(serve, ServeSettings), (join, JoinSettings), (plan, PlanSettings)])
def test_a_bad_adapter_is_refused_before_any_process_starts(tiny_text, tmp_path, monkeypatch, command, kind):
    monkeypatch.setattr(Supervisor, "__enter__", lambda _: pytest.fail("it got as far as starting processes"))
    monkeypatch.setattr(command, "configure_logging", lambda *_: None, raising=False)
    good, bad = random_adapter(tmp_path / "good", tiny_text), random_adapter(tmp_path / "bad", tiny_text, use_dora=True)
    port = ["--port", 0] if kind is ServeSettings else []
    with pytest.raises(VlmeshError, match=r"the adapter b: .*DoRA"):
        command.run(read(tiny_text, *port, "--lora-modules", f"a={good}", f"b={bad}", kind=kind))
