"""The headings under which --help lists a command's flags."""

from ..common.settings import Settings
from .settings import ServeSettings

MOST_USED = "the flags that most people need"
OTHER = "other flags"

_FIRST = ("port", "host", "max_model_len", "quantization", "pipeline_parallel_size")
_FEWEST_TO_GROUP = 30

# A heading takes the fields that it names, else those of the classes that it names, else those of its packages.
_HEADINGS = {
    "the model": "ModelOptions PrecisionOptions tokenizer served_model_name skip_tokenizer_init "
    "enable_lora lora_modules",
    "stages, devices and memory": "llm_stage DeviceOptions DeviceSettings ThreadOptions LayoutOptions layer_split",
    "batching": "scheduler",
    "pictures": "vision_encoder MediaOptions limit_mm_per_prompt max_resident_images",
    "the HTTP API": "gateway RequestMemoryOptions",
    "failures and several hosts": "spare_stages enable_kv_mirror kv_mirror_memory standby_schedulers nnodes "
    "scheduler_port advertise_host redis_url "
    "mesh_name failure_timeout recovery_timeout drain_timeout step_timeout embed_timeout MemberOptions",
    "security": "TlsOptions api_key allow_anonymous allowed_hosts allowed_origins ssl_certfile ssl_keyfile mesh_token",
    "logs and traces": "log_level log_format otlp_traces_endpoint",
    OTHER: "",
    "accepted for vLLM's command lines": "VllmOptions",
}
_HEADING_OF = {word: heading for heading, words in _HEADINGS.items() for word in words.split()}


def groups(kind: type[Settings]) -> dict[str, list[str]]:
    """The fields under each heading, in the order to show them."""
    if len(kind.model_fields) < _FEWEST_TO_GROUP:
        return {"flags": list(kind.model_fields)}
    first = list(_FIRST) if kind is ServeSettings else []
    found: dict[str, list[str]] = {MOST_USED: first} | {heading: [] for heading in _HEADINGS}
    for name in kind.model_fields:
        if name not in first:
            owner = next(base for base in reversed(kind.__mro__) if name in getattr(base, "model_fields", ()))
            words = (name, owner.__name__, owner.__module__.split(".")[1])
            found[next((_HEADING_OF[word] for word in words if word in _HEADING_OF), OTHER)].append(name)
    return {heading: names for heading, names in found.items() if names}
