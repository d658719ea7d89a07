"""The batcher's orders and outputs as the proto's messages, and the last stage's results as the batcher's."""

from ...v1 import membership_pb2 as pb
from ...v1 import scheduler_pb2, stage_pb2
from ..core.images import Prefetch
from ..core.positions import Positions
from ..core.steps import Chunk, ChunkResult, Output, Step

_TEXT = Positions(())


def to_step(epoch: int, step: Step) -> stage_pb2.Step:
    message = stage_pb2.Step(
        epoch=epoch,
        number=step.number,
        token_ids=[token_id for chunk in step.chunks for token_id in chunk.token_ids],
        ended_sequence_ids=step.ended_sequence_ids,
        new_images=[stage_pb2.NewImage(key=image.key, num_rows=image.num_rows) for image in step.new_images],
        held_images=step.held_images,
        sealed=stage_pb2.Labels(**step.sealed) if step.sealed else None,
    )
    _add_positions(message, step.chunks)
    first_row = 0
    for chunk in step.chunks:
        _add_chunk(message, chunk, first_row - chunk.start)
        first_row += len(chunk.token_ids)
    return message


def _add_positions(message: stage_pb2.Step, chunks: list[Chunk]) -> None:
    if not any(chunk.sequence.positions for chunk in chunks):
        message.positions.extend([position for chunk in chunks for position in range(chunk.start, chunk.end)])
        return
    rows = (row for c in chunks for row in (c.sequence.positions or _TEXT).between(c.start, c.end))
    times, heights, widths = zip(*rows, strict=True)
    message.positions.extend(times)
    if not times == heights == widths:
        message.heights.extend(heights)
        message.widths.extend(widths)


def _add_chunk(message: stage_pb2.Step, chunk: Chunk, shift: int) -> None:
    """`shift` turns a position in the sequence into a row of the step."""
    sequence = chunk.sequence
    added = message.chunks.add(
        sequence_id=sequence.id,
        num_past=chunk.start,
        num_tokens=len(chunk.token_ids),
        block_ids=chunk.block_ids,
        sampling=sequence.sampling if chunk.samples else None,
    )
    if chunk.num_guesses or chunk.num_pooled:  # each field that is set takes time
        added.num_guesses, added.num_pooled = chunk.num_guesses, chunk.num_pooled
    if sequence.adapter:
        added.adapter = sequence.adapter
    if chunk.window_block_ids:
        added.window_block_ids.extend(chunk.window_block_ids)
    if chunk.state_in or chunk.state_out:
        added.state_in, added.state_out = chunk.state_in, chunk.state_out
    for run in chunk.two_way:
        added.two_way.add(start=run.start, length=len(run))
    if chunk.scored_ids:
        added.scored_ids.extend(chunk.scored_ids)
        added.top_logprobs = sequence.sampling.top_logprobs
    if chunk.brings_history:
        added.history.rules.CopyFrom(sequence.rules)
        added.history.output_ids.extend(sequence.tokens[sequence.num_prompt_tokens :])
        if sequence.rules.repetition_penalty not in (0, 1):
            added.history.prompt_ids.extend(set(sequence.tokens[: sequence.num_prompt_tokens]))
    for piece in chunk.images:
        row = piece.position + shift
        message.images.add(key=piece.key, image_row=piece.image_row, step_row=row, num_rows=piece.num_rows)
    for view in chunk.views:
        message.views.add(step_row=view.positions.start + shift, num_rows=len(view.positions), keys=view.keys)


def to_prefetch(epoch: int, order: Prefetch) -> pb.Prefetch:
    return pb.Prefetch(
        epoch=epoch,
        ticket=order.ticket,
        key=order.image.key,
        encoder=order.image.encoder,
        num_rows=order.image.num_rows,
        first_row=order.first_row,
    )


def to_chunk_results(result: stage_pb2.StepResult) -> dict[int, ChunkResult]:
    return {
        c.index: ChunkResult(c.more_token_ids, c.logprobs, c.scores, c.pooled, c.error, c.failed) for c in result.chunks
    }


def write_response(response: scheduler_pb2.GenerateResponse, output: Output) -> None:
    """In place, so that a feed need not copy it. Most are one token, and every field that is set takes time."""
    response.index = output.sequence.num_output_tokens - len(output.token_ids)
    response.token_ids.extend(output.token_ids)
    response.num_cached_tokens = output.sequence.num_cached or 0
    if output.finish_reason or output.logprobs or output.prompt_scores:
        rest = scheduler_pb2.GenerateResponse(
            finish_reason=f"FINISH_REASON_{output.finish_reason.name}" if output.finish_reason else None,
            detail=output.detail,
            logprobs=output.logprobs,
            prompt_logprobs=output.prompt_scores,
            embedding=output.embedding,
        )
        response.MergeFrom(rest)
