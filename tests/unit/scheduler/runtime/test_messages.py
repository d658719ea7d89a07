import pytest

from vlmesh.scheduler.core.sequence import Sequence
from vlmesh.scheduler.core.steps import FinishReason, Output
from vlmesh.scheduler.runtime.messages import write_response
from vlmesh.v1 import scheduler_pb2 as pb


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        (None, pb.FINISH_REASON_UNSPECIFIED),
        (FinishReason.STOP, pb.FINISH_REASON_STOP),
        (FinishReason.LENGTH, pb.FINISH_REASON_LENGTH),
        (FinishReason.IMAGE_LOST, pb.FINISH_REASON_IMAGE_LOST),
    ],
)
def test_a_response_has_its_first_tokens_index_and_the_protos_finish_reason(reason, code):
    sequence = Sequence(1, [1, 2, 7, 8, 9], num_prompt_tokens=2, max_tokens=9)
    response = pb.GenerateResponse()
    write_response(response, Output(sequence, [8, 9], reason))
    assert response == pb.GenerateResponse(index=1, token_ids=[8, 9], finish_reason=code)
