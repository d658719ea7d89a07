"""The tokenizer's flags."""

from pydantic import Field

from ..common.settings import GrpcServiceSettings, MemberOptions, ModelOptions, Settings


class TokenizerOptions(Settings):
    chat_template: str | None = Field(None, description="A Jinja template, or its file, in place of the model's own.")


class TokenizerSettings(TokenizerOptions, ModelOptions, MemberOptions, GrpcServiceSettings):
    pass
