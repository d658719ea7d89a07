"""Parameters that would change an answer are followed or refused, never ignored."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from vlmesh.gateway.answer_form import AnswerForm
from vlmesh.gateway.completions import Completion
from vlmesh.gateway.prompts import Prompt
from vlmesh.gateway.schemas import ChatBody, CompletionBody, EmbeddingBody, TokenizeBody
from vlmesh.gateway.upstream import Vocabulary
from vlmesh.v1.membership_pb2 import Mesh

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
SCHEMA = {"type": "object", "required": ["a"]}


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (ChatBody, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, 'no "schema"'),
        (ChatBody, {"response_format": {"type": "json_object", "schema": SCHEMA}}, "schema is not"),
        (ChatBody, {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}}, "needs the type"),
        (ChatBody, {"structured_outputs": {"json_schema": SCHEMA}}, "json_schema is not"),
        (ChatBody, {"repetition_detection": {"max_pattern_size": 4}}, "repetition_detection is not"),
        (ChatBody, {"thinking_token_budget": 9}, "thinking_token_budget is not"),
        (TokenizeBody, {"chat_template": "x"}, "chat_template is not"),
        (EmbeddingBody, {"continue_final_message": True}, "continue_final_message is not"),
        (EmbeddingBody, {"add_special_tokens": True}, "add_special_tokens is not"),
    ],
)
def test_what_would_be_ignored_is_refused(kind, options, cause):
    with pytest.raises(ValidationError, match=cause):
        kind.model_validate(CHAT | options)


def test_a_named_format_without_a_schema_is_any_object():
    asked = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": None}}
    assert ChatBody.model_validate(CHAT | {"response_format": asked}).formats()[0].value == {"type": "object"}


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
def test_max_completion_tokens_holds_on_both_routes(kind):
    body = kind.model_validate(CHAT | {"prompt": "hi", "max_completion_tokens": 40})
    completion = Completion(SimpleNamespace(mesh=Mesh(model={"max_model_len": 100})), body, "m")
    assert completion._request(Prompt([5]), 0, AnswerForm(Vocabulary(), ())).max_tokens == 40
