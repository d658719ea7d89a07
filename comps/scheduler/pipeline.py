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
    def __init__(
        self,
        core: Core,
        first_stage: Peer,
        link_timeout_s: float,
        on_connect: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.core = core
        self.is_connected = False
        self._epoch = core.epoch
        self._first_stage = first_stage
        self._link = StageLink(first_stage.status.address, link_timeout_s, on_failure)
        self._outboxes: dict[Sequence, Outbox] = {}
        self._connecting = asyncio.create_task(self._connect(on_connect))

    async def _connect(self, on_connect: Callable[[], None]) -> None:
        self.is_connected = await self._link.connected()
        on_connect()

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
        self._advance(self.core.step_finished(result.epoch, result.number, list(result.token_ids), result.error))

    def on_prefetched(self, result: pb.PrefetchResult) -> None:
        self._advance(self.core.image_fetched(result.epoch, result.ticket, result.error))

    def on_encoder_lost(self, address: str, reason: str) -> None:
        """Stage 0 would wait long for an encoder that is frozen."""
        for prefetch in self.core.pins.pending_from(address):
            if prefetch in self.core.pins.pending_from(address):
                self._release(prefetch.image.key)
                self._advance(self.core.image_fetched(self._epoch, prefetch.ticket, reason))

    def close(self, reason: str, planned: bool) -> None:
        """Gateways hold each sequence's tokens and submit it again, to this scheduler or to the next."""
        self._link.close()
        suspects = set() if planned else self.core.in_pipeline()
        for sequence, outbox in self._outboxes.items():
            code = grpc.StatusCode.ABORTED if sequence in suspects else grpc.StatusCode.UNAVAILABLE
            outbox.put_nowait(Failure(code, reason))
        self._outboxes.clear()

    def _release(self, key: str) -> None:
        self._first_stage.send(pb.Directive(release=pb.Release(epoch=self._epoch, key=key)))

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
                self._release(order.key)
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
        return Failure(grpc.StatusCode.ABORTED, output.detail)
    token_ids = [] if output.token_id is None else [output.token_id]
    return scheduler_pb2.GenerateResponse(
        index=output.sequence.num_output_tokens - len(token_ids),
        token_ids=token_ids,
        finish_reason=_REASONS[output.finish],
        num_cached_tokens=output.sequence.num_cached,
        detail=output.detail,
    )
