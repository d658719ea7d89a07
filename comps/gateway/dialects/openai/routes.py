"""OpenAI's and vLLM's routes."""

import time
from typing import Any

from fastapi import APIRouter, Response

from ...engine.embeddings import embed
from ...engine.prompting.inspection import FileFacts, inspect_file
from ...engine.prompting.prompts import decode
from ...engine.prompting.truncation import truncated
from ...http.replies import Reply, WatchedResponse
from ..shared.dialect import Routes, truncation_note
from . import parser
from .schemas import ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, InspectBody, TokenizeBody
from .writer import ChatWriter, CompletionWriter, embeddings_json

_STARTED = int(time.time())


class OpenAiRoutes(Routes):
    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/chat/completions")(self.chat_completions)
        router.post("/v1/completions")(self.completions)
        router.post("/v1/embeddings")(self.embeddings)
        router.post("/tokenize")(self.tokenize)
        router.post("/detokenize")(self.detokenize)
        router.post("/inspect", response_model=FileFacts)(self.inspect)
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)

    async def chat_completions(self, body: ChatBody) -> Response:
        """Answers a chat with text and images, in one piece or as server-sent events."""
        request, name = self._for_model(parser.chat_request(body), body.model)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return self._answer(request, ChatWriter(request, body, kind, name), body.stream)

    async def completions(self, body: CompletionBody) -> Response:
        """Continues a text or a list of token ids. Control tokens spelled in the text are read as such."""
        request, name = self._for_model(parser.completion_request(body), body.model)
        return self._answer(request, CompletionWriter(request, body, "text_completion", name), body.stream)

    async def embeddings(self, body: EmbeddingBody) -> Response:
        """Gives the pooled last hidden states of texts, token ids or a chat, as vectors of length 1."""
        request, name = self._for_model(parser.embedding_request(body), body.model)

        async def work(reply: Reply) -> None:
            vectors, usage = await embed(request, self._upstream, self._settings)
            await reply.json(embeddings_json(vectors, usage, body.encoding_format == "base64", name))

        return WatchedResponse(work)

    async def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        """Gives the token ids of a prompt or a chat, with placeholders for its images."""
        self._models.choose(body.model)
        request = parser.tokenize_request(body)
        prompt, context = await self._prompt(request), self._upstream.mesh.model.max_model_len
        note = truncation_note(truncated(request, [prompt.num_cut]))
        return {"count": len(prompt.token_ids), "max_model_len": context, "tokens": prompt.token_ids} | note

    async def detokenize(self, body: DetokenizeBody) -> dict[str, str]:
        """Gives the text of token ids, control tokens included."""
        self._models.choose(body.model)
        return {"prompt": await decode(body.tokens, self._upstream, "tokens")}

    async def inspect(self, body: InspectBody) -> Response:
        """Tells a file's pages or frames, and the tokens that each would take. It draws and encodes none."""
        self._models.choose(body.model)

        async def work(reply: Reply) -> None:
            source, frames, kwargs = body.file.image("file"), body.frames(), body.processor_kwargs()
            facts = await inspect_file(source, frames, kwargs, body.cache_salt, self._upstream, self._settings)
            await reply.json(vars(facts) | {"pages": (vars(page) for page in facts.pages)})

        return WatchedResponse(work)

    async def models(self) -> dict[str, Any]:
        """Lists the served model, under each of its names, and then its LoRA adapters."""
        return {"object": "list", "data": [await self.model(name) for name in self._models.names]}

    async def model(self, name: str) -> dict[str, Any]:
        """Describes the served model or an adapter. A `root` is never a path that the name does not tell."""
        root, adapter = self._models.choose(name)
        return {
            "id": name or root,
            "object": "model",
            "created": _STARTED,
            "owned_by": "vlmesh",
            "root": root,
            "parent": self._models.own_names[0] if adapter else None,
            "max_model_len": self._upstream.mesh.model.max_model_len,
        }
