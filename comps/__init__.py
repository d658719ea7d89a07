"""vlmesh serves vision-language models, cut into pipeline stages, as a mesh of small services."""

import importlib
import os

# Hugging Face's libraries read this as they are imported, and child processes inherit it.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ.get("HF_HUB_DISABLE_TELEMETRY") or "1"

__version__ = "0.1.0"

_OF_OFFLINE = (
    *("LLM", "SamplingParams", "StructuredOutputsParams", "LoRARequest", "RequestError"),
    *("RequestOutput", "CompletionOutput", "Logprob", "EmbeddingRequestOutput", "EmbeddingOutput"),
)


def __getattr__(name: str) -> object:
    """Every service imports this package, so these are loaded on first use. __init__.pyi has their types."""
    if name not in _OF_OFFLINE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".offline", __name__), name)
