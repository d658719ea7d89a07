"""What a command line that was written for vLLM may hold, beyond the flags that we share."""

import re
from typing import Any

SHORT = {"--pipeline-parallel-size": "-pp", "--tensor-parallel-size": "-tp", "--quantization": "-q", "--help": "-h"}

_SECOND_MESH = "start a mesh for each replica"
_PER_REQUEST = "send sampling parameters with each request, or edit generation_config.json in a copy of the model"
_EDIT = "edit config.json in a copy of the model"

INSTEAD = {
    "--data-parallel-size": _SECOND_MESH,
    "-dp": _SECOND_MESH,
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--default-mm-loras": "give the adapter to --lora-modules, and name it as `model` in each request",
    "--generation-config": _PER_REQUEST,
    "--override-generation-config": _PER_REQUEST,
    "--default-chat-template-kwargs": "send chat_template_kwargs with each request",
    "--media-io-kwargs": "send media_io_kwargs with each request",
    "--kv-cache-memory-bytes": "use --kv-cache-memory",
    "--hf-overrides": _EDIT,
    "--rope-scaling": _EDIT,
    "--speculative-config": "use --num-speculative-tokens",
    "--tokenizer": "put the tokenizer's files in the model's folder",
}
"""Flags that we lack, and that could not be ignored without changing what the user asked for."""

_DTYPES = {"half": "float16", "float": "float32"}
_FACTORS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def in_our_words(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's spellings of values: `--dtype half`, `--max-model-len 32k` and `--max-model-len auto`."""
    values = dict(given)
    if dtype := _DTYPES.get(str(values.get("dtype"))):
        values["dtype"] = dtype
    for name in ("max_model_len", "max_num_batched_tokens"):
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(values.get(name))):
            values[name] = round(float(match[1]) * _FACTORS[match[2]])
    if values.get("max_model_len") in ("auto", "-1"):
        values["max_model_len"] = None
    return values
