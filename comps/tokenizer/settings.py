"""The tokenizer's flags."""

import os
from typing import Annotated

from pydantic import AfterValidator, Field

from ..common.settings import GrpcServiceSettings, MemberOptions, ModelOptions, Settings


def _check_template(value: str) -> str:
    if "{" not in value and not os.path.isfile(value):
        raise ValueError(f"there is no file {value}, and it is no Jinja template either")
    return value


class TokenizerOptions(Settings):
    chat_template: Annotated[str, AfterValidator(_check_template)] | None = Field(
        None, description="A Jinja template, or its file, in place of the model's own."
    )


class TokenizerSettings(TokenizerOptions, ModelOptions, MemberOptions, GrpcServiceSettings):
    pass
