"""The scheduler's core for one epoch: events in, orders out. It has no sockets and no clock.

Age counts from admission. The oldest running sequence can take blocks from all the others and is first in line
for images, so it always makes progress, and so in turn does every sequence.
"""

import enum
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from .blocks import BlockPool
from .images import ImagePins, Prefetch, Release
from .sequence import ImageSlice, Sequence


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    steps_in_flight: int
    max_image_rows: int
    prefix_caching: bool = True


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    tenure: int
    start: int
    token_ids: list[int]
    block_ids: list[int]
    images: list[ImageSlice]
    samples: bool

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def is_current(self) -> bool:
        """False once the sequence has ended or been pre-empted."""
        return self.tenure == self.sequence.tenure


@dataclass(frozen=True)
class Step:
    number: int
    chunks: list[Chunk]


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()
    IMAGE_LOST = enum.auto()
    ERROR = enum.auto()


@dataclass(frozen=True)
class Output:
    sequence: Sequence
    token_id: int | None = None
    finish: Finish | None = None
    detail: str = ""


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    steps: int = 0


class Core:
    """After any event, call `schedule` and carry out its orders in sequence."""

    def __init__(self, limits: Limits, epoch: int = 1, counters: Counters | None = None) -> None:
        self.limits = limits
        self.epoch = epoch
        self.counters = counters or Counters()
        self.pool = BlockPool(limits.num_blocks, limits.block_size, limits.prefix_caching)
        self.pins = ImagePins(limits.max_image_rows)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.in_flight: deque[Step] = deque()
        self.last_step = 0

    def add(self, sequence: Sequence) -> None:
        """The sequence must fit the pool at its full length, less its last token, which is never computed.

        An answer that has begun goes ahead of those that have not.
        """
        place = len(self.waiting)
        if sequence.num_output_tokens:
            place = next((index for index, other in enumerate(self.waiting) if not other.num_output_tokens), place)
        self.waiting.insert(place, sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Frees its blocks at once: stages run steps in order, so a later step cannot disturb an earlier one."""
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def image_fetched(self, epoch: int, ticket: int, error: str = "") -> list[Output]:
        key = self.pins.settle(ticket, succeeded=not error) if epoch == self.epoch else None
        if key is None or not error:
            return []
        self.pins.forget(key)
        affected = [
            sequence
            for sequence in self.running
            if any(image.key == key and image.end > sequence.num_scheduled for image in sequence.images)
        ]
        return self._end(affected, Finish.IMAGE_LOST, error)

    def step_finished(self, epoch: int, number: int, token_ids: list[int], error: str = "") -> list[Output]:
        """Results come in order; any other is stale or a repeat, and is dropped."""
        if epoch != self.epoch or not self.in_flight or self.in_flight[0].number != number:
            return []
        step = self.in_flight.popleft()
        if not error and len(token_ids) != (expected := sum(chunk.samples for chunk in step.chunks)):
            error = f"the last stage sent {len(token_ids)} tokens where {expected} were due"
        if error:
            return self._end([chunk.sequence for chunk in step.chunks if chunk.is_current], Finish.ERROR, error)
        outputs, sampled = [], iter(token_ids)
        for chunk in step.chunks:
            token_id = next(sampled) if chunk.samples else None
            if chunk.is_current:
                chunk.sequence.num_computed = chunk.end
                self.pool.publish(chunk.sequence, chunk.start, chunk.end)
                if token_id is not None:
                    outputs.append(self._accept(chunk.sequence, token_id))
        return outputs

    def in_pipeline(self) -> set[Sequence]:
        return {chunk.sequence for step in self.in_flight for chunk in step.chunks}

    def schedule(self) -> list[Step | Prefetch | Release]:
        orders: list[Step | Prefetch | Release] = []
        self._admit()
        while len(self.in_flight) < self.limits.steps_in_flight and (chunks := self._next_chunks()):
            self.last_step += 1
            self.counters.steps += 1
            self.in_flight.append(Step(self.last_step, chunks))
            orders.append(self.in_flight[-1])
        in_use = (piece.key for step in self.in_flight for chunk in step.chunks for piece in chunk.images)
        needed = (image for sequence in self.running for image in sequence.images if image.end > sequence.num_scheduled)
        return orders + self.pins.update(in_use, needed)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_num_seqs:
            sequence = self.waiting[0]
            num_cached = self.pool.admit(sequence)
            if num_cached is None:
                return
            self.running.append(self.waiting.popleft())
            sequence.num_scheduled = sequence.num_computed = num_cached
            if sequence.num_cached is None:
                sequence.num_cached = min(num_cached, sequence.num_prompt_tokens)
                self.counters.prompt_tokens += sequence.num_prompt_tokens
                self.counters.cached_tokens += sequence.num_cached

    def _next_chunks(self) -> list[Chunk]:
        """Decoding sequences first, so that a long prompt never stalls a stream; prompts fill what is left."""
        budget = self.limits.max_num_batched_tokens
        if any(sequence.isolated for sequence in self.in_pipeline()):
            return []
        for sequence in self.running:
            if sequence.isolated and (end := self._reach(sequence, budget)) > sequence.num_scheduled:
                return [] if self.in_flight else [self._cut(sequence, end)]
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        share = min(-(-len(decoding) // self.limits.steps_in_flight), budget)
        chunks: list[Chunk] = []
        for sequence in decoding:
            if len(chunks) == share:
                break
            if sequence.blocks and sequence.num_scheduled < len(sequence.tokens) and self._make_room(sequence):
                chunks.append(self._cut(sequence, len(sequence.tokens)))
        budget -= len(chunks)
        for sequence in self.running:
            if budget and not sequence.is_decoding:
                end = self._reach(sequence, budget)
                if end > sequence.num_scheduled:
                    budget -= end - sequence.num_scheduled
                    chunks.append(self._cut(sequence, end))
        return chunks

    def _make_room(self, sequence: Sequence) -> bool:
        """Pre-empts the youngest sequences until this one has its next block, or is itself the youngest."""
        while not self.pool.grow(sequence):
            youngest = self.running[-1]
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            self.counters.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _reach(self, sequence: Sequence, budget: int) -> int:
        """How far a chunk may go: to the end of the budget, or to the first row of an image that is not ready."""
        end = min(len(sequence.tokens), sequence.num_scheduled + budget)
        pieces = sequence.image_slices(sequence.num_scheduled, end)
        return next((piece.position for piece in pieces if not self.pins.is_ready(piece.key)), end)

    def _cut(self, sequence: Sequence, end: int) -> Chunk:
        start, sequence.num_scheduled = sequence.num_scheduled, end
        return Chunk(
            sequence,
            sequence.tenure,
            start,
            token_ids=sequence.tokens[start:end],
            block_ids=sequence.blocks[: self.pool.blocks_for(end)],
            images=sequence.image_slices(start, end),
            samples=end == len(sequence.tokens),
        )

    def _accept(self, sequence: Sequence, token_id: int) -> Output:
        sequence.tokens.append(token_id)
        sequence.isolated = False
        if token_id in sequence.stop_token_ids:
            finish = Finish.STOP
        elif sequence.num_output_tokens >= sequence.max_tokens:
            finish = Finish.LENGTH
        else:
            return Output(sequence, token_id)
        self._evict(sequence)
        return Output(sequence, token_id, finish)

    def _end(self, sequences: Iterable[Sequence], finish: Finish, detail: str) -> list[Output]:
        outputs = [Output(sequence, finish=finish, detail=detail) for sequence in sequences]
        for output in outputs:
            self._evict(output.sequence)
        return outputs

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        sequence.num_scheduled = sequence.num_computed = 0
        sequence.tenure += 1
