"""The gateway's flags."""

import re
from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field

from ..common.settings import MemberOptions, Port, ServiceSettings, Settings, Size


def _image_limit(value: object) -> object:
    """vLLM writes the limit as image=4 or {"image": 4}."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r'\s*(?:image\s*=\s*)?(\d+)\s*|\s*\{\s*"image"\s*:\s*(\d+)\s*\}\s*', value)
    if match is None:
        raise ValueError('expected image=N or {"image": N}')
    return match[1] or match[2]


class GatewayOptions(Settings):
    port: Port = Field(8000, description="The HTTP port.")
    served_model_name: str | None = Field(None, description="The model's name in the API. Default: as it was given.")
    limit_mm_per_prompt: Annotated[int, BeforeValidator(_image_limit)] = Field(
        32, ge=0, description="The most images in a request, as image=N."
    )
    max_body_size: Size = Field(ByteSize(64 << 20), le=90 << 20, description="Larger requests get status 413.")


class GatewaySettings(GatewayOptions, MemberOptions, ServiceSettings):
    pass
