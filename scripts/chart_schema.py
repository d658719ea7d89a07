"""Writes the flags and back ends in the chart's values.schema.json. With --check, fails if they are out of date."""

import json
import re
import sys
import textwrap
import typing
from pathlib import Path

from vlmesh.cli.flags import flag
from vlmesh.cli.services import SERVICES
from vlmesh.llm_stage.settings import BackendName

TARGET = Path(__file__).resolve().parent.parent / "deploy" / "helm" / "values.schema.json"

SECTIONS = {
    "gateway": "gateway",
    "tokenizer": "tokenizer",
    "scheduler": "scheduler",
    "encoder": "vision-encoder",
    "stage": "llm-stage",
}

# `settings` takes every flag but these. A secret there would stand in the open, in a Deployment.
SECRETS = {"api_key", "mesh_token", "redis_url", "tls_ca", "tls_cert", "tls_key"}
FROM_OTHER_VALUES = {"model", "revision", "backend", "device", "drain_timeout", "recovery_timeout"}
FROM_OTHER_VALUES |= {"pipeline_parallel_size", "tensor_parallel_size", "enable_lora", "lora_modules"}
THE_CHARTS_OWN = {"advertise_host", "port", "metrics_port", "scheduler", "mesh_name", "ready_once_joined"}
THE_CHARTS_OWN |= {"gpus", "spare", "stage_index", "tls"}
THE_CHARTS_OWN |= {"ssl_certfile", "ssl_keyfile"}  # probes, hooks and routes speak plain HTTP to a gateway


def flags_of(service: str) -> set[str]:
    names = SERVICES[service][0].model_fields.keys() - SECRETS - FROM_OTHER_VALUES - THE_CHARTS_OWN
    return {flag(name).removeprefix("--") for name in names}


def with_enum(text: str, path: list[str], choices: list[str]) -> str:
    """Replaces the first enum after each key of `path` in turn. The rest of the file keeps its hand-made layout."""
    start = 0
    for key in path:
        start = text.index(f'"{key}": {{', start)
    indent = " " * (start - text.rindex("\n", 0, start) - 1)
    enum = f'"{path[-1]}": {{"enum": {json.dumps(choices)}}}'
    if len(indent + enum) >= 120:
        lines = textwrap.wrap(json.dumps(choices)[1:-1], 118 - len(indent), break_on_hyphens=False)
        enum = f"\n{indent}".join([f'"{path[-1]}": {{"enum": [', *(f"  {line}" for line in lines), "]}"])
    return text[:start] + re.sub(r"[^}]*\}", enum, text[start:], count=1)


def generate(text: str) -> str:
    # The top-level settings reach every pod. Those that compute nothing ignore dtype.
    shared = set.intersection(*map(flags_of, SERVICES)) | {"dtype"}
    text = with_enum(text, ["settings", "propertyNames"], sorted(shared))
    for section, service in SECTIONS.items():
        text = with_enum(text, [section, "settings", "propertyNames"], sorted(flags_of(service)))
    return with_enum(text, ["stage", "backend"], ["", *typing.get_args(BackendName)])


def main() -> None:
    present = TARGET.read_text()
    if (wanted := generate(present)) != present:
        if "--check" in sys.argv:
            sys.exit(f"out of date, run `make chart-schema`: {TARGET.name}")
        TARGET.write_text(wanted)


if __name__ == "__main__":
    main()
