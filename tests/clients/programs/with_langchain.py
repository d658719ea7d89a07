"""Asks about pictures through LangChain, and prints the answers. Arguments: base URL, model, PNG files."""

import base64
import json
import sys
from pathlib import Path
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Sighting(BaseModel):
    """What a picture shows."""

    colour: Literal["red", "green", "blue"]
    shape: Literal["circle", "square"]


url, model, *paths = sys.argv[1:]
chat = ChatOpenAI(base_url=url, model=model, api_key="EMPTY", temperature=0, max_tokens=64, max_retries=0)


def question(path):
    image = {"type": "image", "base64": base64.b64encode(Path(path).read_bytes()).decode(), "mime_type": "image/png"}
    return [HumanMessage([image, {"type": "text", "text": "What colour is the circle?"}])]


whole = chat.invoke(question(paths[0]))
chunks = list(chat.stream(question(paths[0]), stream_usage=True))
answers = {
    "text": whole.content,
    "usage": whole.usage_metadata,
    "pieces": [chunk.content for chunk in chunks],
    "streamed_usage": sum(chunks[1:], chunks[0]).usage_metadata,
}
for method in ("json_schema", "function_calling"):
    structured = chat.with_structured_output(Sighting, method=method)
    answers[method] = [structured.invoke(question(path)).model_dump() for path in paths]
print(json.dumps(answers))
