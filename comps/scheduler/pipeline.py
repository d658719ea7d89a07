"""Connects the core to the stages and to the callers of Generate, for one epoch."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from ..common.link import StageLink
from ..v1 import membership_pb2 as pb
from ..v1 import scheduler_pb2, stage_pb2
from .core import Core, Finish, Output, Step
from .images import Prefetch
from .members import Peer
from .sequence import Sequence

_REASONS = {
    None: scheduler_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: scheduler_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: scheduler_pb2.FINISH_REASON_LENGTH,
    Finish.IMAGE_LOST: scheduler_pb2.FINISH_REASON_IMAGE_LOST,
}


@dataclass(frozen=True)
class Failure:
    code: grpc.StatusCode
    message: str


# Holds at most one entry per token that the sequence may produce.
Outbox = asyncio.Queue[scheduler_pb2.GenerateResponse | Failure]


class Pipeline:
    def __init__(self, epoch: int, core: Core, first_stage: Peer, on_failure: Callable[[str], None]) -> None:
        self.core = core
        self._epoch = epoch
        self._first_stage = first_stage
        self._link = StageLink(first_stage.status.address, on_failure)
        self._outboxes: dict[Sequence, Outbox] = {}

    def submit(self, sequence: Sequence) -> Outbox:
        outbox = self._outboxes[sequence] = Outbox()
        self.core.add(sequence)
        self._advance([])
        return outbox

    def cancel(self, sequence: Sequence) -> None:
        if self._outboxes.pop(sequence, None) is not None:
            self.core.cancel(sequence)
            self._advance([])

    def on_result(self, result: stage_pb2.StepResult) -> None:
        if result.epoch == self._epoch:
            self._advance(self.core.step_finished(result.number, list(result.token_ids), result.error))

    def on_prefetched(self, result: pb.PrefetchResult) -> None:
        if result.epoch == self._epoch:
            self._advance(self.core.image_fetched(result.ticket, result.error))

    def close(self, reason: str) -> None:
        self._link.close()
        for outbox in self._outboxes.values():
            outbox.put_nowait(Failure(grpc.StatusCode.UNAVAILABLE, reason))
        self._outboxes.clear()

    def _advance(self, outputs: list[Output]) -> None:
        # The next step leaves first, so that the stages work while tokens travel to their users.
        for order in self.core.schedule():
            if isinstance(order, Step):
                self._link.send([stage_pb2.StepFrame(step=self._encode(order))])
            elif isinstance(order, Prefetch):
                image = order.image
                prefetch = pb.Prefetch(
                    epoch=self._epoch,
                    ticket=order.ticket,
                    key=image.key,
                    encoder=image.encoder,
                    num_rows=image.num_rows,
                )
                self._first_stage.send(pb.Directive(prefetch=prefetch))
            else:
                self._first_stage.send(pb.Directive(release=pb.Release(epoch=self._epoch, key=order.key)))
        for output in outputs:
            outbox = self._outboxes.pop(output.sequence) if output.finish else self._outboxes[output.sequence]
            outbox.put_nowait(_response(output))

    def _encode(self, step: Step) -> stage_pb2.Step:
        message = stage_pb2.Step(epoch=self._epoch, number=step.number)
        for chunk in step.chunks:
            first_row = len(message.token_ids)
            message.chunks.add(
                sequence_id=chunk.sequence.id,
                num_past=chunk.start,
                num_tokens=len(chunk.token_ids),
                block_ids=chunk.block_ids,
                sampling=chunk.sequence.sampling if chunk.samples else None,
            )
            message.token_ids.extend(chunk.token_ids)
            message.positions.extend(range(chunk.start, chunk.end))
            for piece in chunk.images:
                step_row = first_row + piece.position - chunk.start
                message.images.add(key=piece.key, image_row=piece.image_row, step_row=step_row, num_rows=piece.num_rows)
        return message


def _response(output: Output) -> scheduler_pb2.GenerateResponse | Failure:
    if output.finish is Finish.ERROR:
        return Failure(grpc.StatusCode.INTERNAL, output.detail)
    token_ids = [] if output.token_id is None else [output.token_id]
    return scheduler_pb2.GenerateResponse(
        index=output.sequence.num_output_tokens - len(token_ids),
        token_ids=token_ids,
        finish_reason=_REASONS[output.finish],
        num_cached_tokens=output.sequence.num_cached,
        detail=output.detail,
    )
