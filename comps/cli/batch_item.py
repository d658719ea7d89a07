"""One request of a batch, and the row of results that it gets."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from .client import Json

ID_FAMILY = "batch_req_"
ID_PREFIX = ID_FAMILY + "v1_"  # the version of the results file, and of the way that ids are made
CHAT = "/v1/chat/completions"

CustomId = str | int


@dataclass(frozen=True)
class Item:
    custom_id: CustomId | None
    line: int | None = None
    url: str = CHAT
    body: Json | None = None
    picture: Path | None = None
    """It is read, and put in the body's last message, only when the request is sent."""
    problem: tuple[str, str] | None = None
    """The code and message of its error row, if it cannot be sent."""

    @property
    def id(self) -> str:
        """Equal for equal requests, wherever the line stands and however it is spaced."""
        content = [self.custom_id, self.url, self.body, self.problem and self.line]
        return ID_PREFIX + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def label(self) -> str:
        return f"line {self.line}" if self.line else str(self.custom_id)

    def row(self, response: Json | None, problem: tuple[str, str] | None = None) -> Json:
        error = problem and {"code": problem[0], "message": problem[1], "line": self.line}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
