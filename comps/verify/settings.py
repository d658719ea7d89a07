"""The flags of `vlmesh verify`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from ..common.settings import ModelOptions, ThreadOptions

DEFAULT_PROMPT = "Describe what you see, and count from 1 to 12. Was hältst du davon?"


class VerifySettings(ThreadOptions, ModelOptions):
    reference: str | None = Field(
        None,
        description="A file of recorded tensors, or a model to run in transformers. "
        "Default: expected.safetensors if the model's folder has it, else the model itself.",
    )
    prompt: str | None = Field(None, min_length=1, description="A user's message. Default: a short one of ours.")
    token_ids: str | None = Field(
        None, pattern=r"^\d+(,\d+)*$", description="The prompt as ids, as in 1,15,7. It needs no tokenizer."
    )
    image: Path | None = Field(None, description="The picture for a vision model. Default: a generated one.")
    backend: Literal["torch", "openvino"] = Field("torch", description="Only torch shows the parts inside a layer.")
    tolerance: float = Field(
        1e-4, gt=0, description="The error allowed in a row, as a share of the reference's largest value there."
    )

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if self.token_ids and (self.prompt or self.image):
            raise ValueError("--token-ids is the whole prompt, and goes with neither --prompt nor --image")
        return self
