"""Opens the adapters of --lora-modules before any process starts, so that a bad one is refused at once."""

from ...llm_stage.settings import StageOptions
from ...models.adapters import Adapter
from ...models.checkpoint import Checkpoint
from ...models.family import Model


def open_adapters(options: StageOptions, checkpoint: Checkpoint, model: Model) -> list[Adapter]:
    """It downloads those on the hub, which the stages then find in the cache."""
    return [Adapter.open(name, path, checkpoint, model) for name, path in options.lora_modules.items()]
