"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Response

from ..shared.dialect import Routes
from .parser import message_request
from .schemas import MessagesBody
from .writer import MessageError, MessageWriter


class AnthropicRoutes(Routes):
    error_shape = MessageError

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/messages")(self.messages)
        router.post("/v1/messages/count_tokens")(self.count_tokens)

    async def messages(self, body: MessagesBody) -> Response:
        """Answers a chat of text, images, documents and calls. A last message of the assistant's is continued."""
        request, name = self._for_model(message_request(body), body.model)
        return self._answer(request, MessageWriter(request, name), body.stream)

    async def count_tokens(self, body: MessagesBody) -> dict[str, int]:
        """Counts the tokens of the prompt that /v1/messages would make, those of its images included."""
        self._models.choose(body.model)
        return {"input_tokens": len((await self._prompt(message_request(body))).token_ids)}
