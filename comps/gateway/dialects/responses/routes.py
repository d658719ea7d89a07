"""The routes of OpenAI's Responses API."""

from typing import Any

from fastapi import APIRouter, Response

from ...engine.prompting.truncation import truncated
from ..shared.dialect import Routes, truncation_note
from .parser import response_request
from .schemas import ResponseBody
from .writer import ResponseWriter


class ResponsesRoutes(Routes):
    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/responses")(self.responses)
        router.post("/v1/responses/input_tokens")(self.input_tokens)

    async def responses(self, body: ResponseBody) -> Response:
        """Answers a conversation of text, pictures, files and calls. Nothing is stored, so it must be sent whole."""
        request, name = self._for_model(response_request(body), body.model)
        return self._answer(request, ResponseWriter(request, body, name), body.stream)

    async def input_tokens(self, body: ResponseBody) -> dict[str, Any]:
        """Counts the tokens of the prompt that /v1/responses would make, those of its images included."""
        self._models.choose(body.model)
        prompt = await self._prompt(request := response_request(body))
        note = truncation_note(truncated(request, [prompt.num_cut]))
        return {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)} | note
