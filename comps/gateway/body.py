"""What all request bodies and their parts have in common."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

Json = dict[str, Any]
Unsupported = dict[str, tuple[object, ...]]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[Unsupported] = {}
    """Keys that are refused, each with the values at which it changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if value is not None}
        for name in sorted(values.keys() & cls.unsupported.keys()):
            if values[name] not in cls.unsupported[name]:
                raise ValueError(f"{name} is not supported")
        return values
