"""Drives the real batcher against a model of the stages that notices any misuse of blocks or images.

As a script it runs a range of seeds: `python tests/support/simulation.py FIRST END`.
"""

import dataclasses
import itertools
import random
import sys
from collections import Counter, deque

from vlmesh.scheduler.core.batcher import Batcher, Counters, Limits
from vlmesh.scheduler.core.images import Prefetch, Release
from vlmesh.scheduler.core.sequence import Image, Sequence
from vlmesh.scheduler.core.steps import ChunkResult, FinishReason, Step
from vlmesh.scheduler.runtime.requests import attended_images

PLACEHOLDER, STOP = 9, 0
IMAGE_ROWS = {"a": 3, "b": 3, "c": 7, "d": 12}


def next_token(inputs):
    """Depends on every input before it, as a model's does. Some tokens are likelier, so that guesses can be right."""
    return (0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 5)[hash(tuple(inputs)) % 13]


def score(inputs):
    return hash(tuple(inputs)) % 1000


def model_inputs(sequence, answer=()):
    """A row that attends to images differs by them."""
    inputs = [*sequence.tokens[: sequence.num_prompt_tokens], *answer]
    for image in sequence.images:
        for position, value in enumerate(inputs):
            if position in image.seen_from:
                inputs[position] = (value, ord(image.key))
        for piece in () if image.cross_rows else image.slices(0, len(inputs)):
            for offset in range(piece.num_rows):
                inputs[piece.position + offset] = (ord(piece.key), piece.image_row + offset)
    return inputs


def ruled(token, output):
    """A rule that depends on all of the output so far."""
    return (token + sum(output)) % 9


def solo_answer(sequence):
    answer = []
    while len(answer) < sequence.max_tokens and not sequence.stop_token_ids & set(answer):
        token = next_token(model_inputs(sequence, answer))
        answer.append(ruled(token, answer) if sequence.rules else token)
    return answer


def random_sequence(rng, sequence_id, cross=False):
    """Few tokens and few images, so that prompts often share a start."""
    tokens, images = [1] * rng.choice([0, 4, 9]), []
    for key in rng.choices(list(IMAGE_ROWS), k=rng.choice([0, 0, 1, 1, 2])):
        runs = []
        for length in [1] if cross else (IMAGE_ROWS[key] - 2, 2):
            runs.append(range(len(tokens), len(tokens) + length))
            tokens += [PLACEHOLDER] * length + [2] * (rng.choice([0, 3]) if cross else 1)
        images.append(Image(key, "encoder", tuple(runs)))
    if cross:
        rows = [IMAGE_ROWS[image.key] for image in images]
        images = attended_images(images, rows, Simulation.MAX_CROSS_ROWS)
    tokens += rng.choices([1, 2], k=rng.randint(1, 8))
    stops = frozenset(rng.choice([[], [STOP]]))
    sequence = Sequence(sequence_id, tokens, len(tokens), rng.randint(1, 15), stops, tuple(images))
    kind = rng.choice(["plain"] * 5 + ["rules", "rules", "scores", "only scores", "mean", "last"])
    sequence.rules = "some" if kind == "rules" else None
    sequence.scores_prompt = "scores" in kind
    sequence.pooling = kind if kind in ("mean", "last") else None
    if sequence.pooling or kind == "only scores":
        sequence.max_tokens = 0
    sequence.cache_salt, sequence.request_id = rng.choice(["", "", "", "salt"]), rng.choice(["", "a", "a", "b"])
    return sequence


class Simulation:
    LONGEST = 60
    MAX_CROSS_ROWS = 19

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        size = rng.choice([1, 2, 4, 8])
        cross = rng.random() < 0.3
        self.limits = Limits(
            num_blocks=-(-self.LONGEST // size) * rng.choice([1, 1, 4]),
            block_size=size,
            max_num_seqs=rng.choice([1, 3, 16]),
            max_num_batched_tokens=rng.choice([1, 3, 7, 100]),
            steps_in_flight=rng.choice([1, 2, 4]),
            max_image_rows=self.MAX_CROSS_ROWS if cross else rng.choice([1, 10, 100]),
            prefix_caching=rng.random() < 0.8,
            num_guesses=rng.choice([0, 1, 4]),
            max_extra_logit_rows=rng.choice([2, 64]),
            target_step_seconds=rng.choice([None, None, 0, 1e-3]),
            doubling_context=rng.choice([1, 100]),
            parallel_steps=rng.choice([1, 4]),
        )
        self.batcher = Batcher(self.limits, 1, Counters())
        self.arrivals = deque(random_sequence(rng, number, cross) for number in range(rng.randint(1, 14)))
        self.open, self.answers, self.complete = [], {}, set()
        self.cache, self.held, self.attended, self.histories = {}, {}, set(), {}
        self.steps, self.results, self.orders, self.fetched = deque(), deque(), deque(), deque()
        self.fetching, self.seen_results, self.seen_fetches = {}, [], []
        self.sent = {}
        self.failures, self.totals = Counter(), Counter()

    def run(self):
        for _ in range(50_000):
            queues = [
                (self.arrivals, self._arrive),
                (self.steps, self._compute),
                (self.results, self._return_result),
                (self.orders, self._take_order),
                (self.fetching, self._finish_fetch),
                (self.fetched, self._return_fetch),
            ]
            events = [event for queue, event in queues if queue]
            if not events:
                return
            faults = [self._cancel, self._lose_epoch, self._lose_encoder, self._repeat, self._repeat]
            self.rng.choice(faults if self.rng.random() < 0.04 else events)()
        raise AssertionError("the batcher never came to rest")

    def _arrive(self):
        sequence = self.arrivals.popleft()
        self.open.append(sequence)
        self.answers[sequence.id] = (dataclasses.replace(sequence, tokens=list(sequence.tokens)), [])
        self.batcher.add(sequence)
        self._deliver([])

    def _cancel(self):
        if self.open:
            self.batcher.cancel(self.open.pop(self.rng.randrange(len(self.open))))
            self._deliver([])

    def _compute(self):
        step, size, tokens, results = self.steps.popleft(), self.limits.block_size, [], {}
        for sequence_id in step.ended_sequence_ids:
            self.histories.pop(sequence_id, None)
        failed = self.rng.random() < 0.01
        self.attended &= set(step.held_images)
        for image in () if failed else step.new_images:
            assert image.key in self.held, "a step brings an image that stage 0 does not hold"
            self.attended.add(image.key)
        assert sum(IMAGE_ROWS[key] for key in self.attended) <= self.MAX_CROSS_ROWS
        if not self.attended.issuperset(key for chunk in step.chunks for view in chunk.views for key in view.keys):
            assert failed or self.totals["failed steps"], "a step attends to an image that never came"
            failed = True
        for chunk in step.chunks:
            inputs = list(chunk.token_ids)
            for piece in chunk.images:
                assert piece.key in self.held, "a step uses an image that stage 0 does not hold"
                assert piece.image_row >= self.held[piece.key], "a step uses rows that were never encoded"
                for offset in range(piece.num_rows):
                    inputs[piece.position - chunk.start + offset] = (ord(piece.key), piece.image_row + offset)
            for view in chunk.views:
                for position, key in itertools.product(view.positions, view.keys):
                    inputs[position - chunk.start] = (inputs[position - chunk.start], ord(key))
            for position, value in enumerate(inputs, chunk.start):
                self.cache[chunk.block_ids[position // size], position % size] = value, self._scope(chunk.sequence)
        for index, chunk in enumerate(step.chunks):  # after all writes, so that two chunks in one block would show
            inputs, scopes = zip(
                *(self.cache[chunk.block_ids[p // size], p % size] for p in range(chunk.end)), strict=True
            )
            assert set(scopes) == {self._scope(chunk.sequence)}, "a chunk reads a block that it must not share"
            picked = self._pick(step, chunk, inputs) if chunk.samples else []
            tokens += picked[:1]
            scores = [(score(inputs[:end]), token) for end, token in enumerate(chunk.scored_ids, chunk.start + 1)]
            pooled = [score(inputs[: row + 1]) for row in range(chunk.end - chunk.num_pooled, chunk.end)]
            results[index] = ChunkResult(picked[1:], scores=scores, pooled=[sum(pooled)] if pooled else [])
        self.totals.update({"failed steps": failed, "images sent": len(step.new_images)})
        seconds = self.rng.choice([0, 1e-6, 1e3, *[0.3 * sum(len(chunk.token_ids) for chunk in step.chunks)] * 9])
        self.results.append((self.batcher.epoch, step.number, tokens, "failed" if failed else "", results, seconds))

    def _scope(self, sequence):
        return sequence.cache_salt, self.limits.prefix_caching or sequence.request_id or sequence.id

    def _pick(self, step, chunk, inputs):
        if chunk.brings_history:
            self.histories[chunk.sequence.id] = self.sent[step.number, chunk.sequence.id]
        picked = []
        for end, guess in itertools.zip_longest(
            range(chunk.end - chunk.num_guesses, chunk.end + 1),
            chunk.token_ids[len(chunk.token_ids) - chunk.num_guesses :],
        ):
            picked.append(next_token(inputs[:end]))
            if chunk.sequence.rules:
                history = self.histories[chunk.sequence.id]
                picked[-1] = ruled(picked[-1], history)
                history.append(picked[-1])
            if picked[-1] != guess:
                break
        return picked

    def _return_result(self):
        self.seen_results.append(self.results.popleft())
        self._deliver(self.batcher.step_finished(*self.seen_results[-1]))

    def _return_fetch(self):
        self.seen_fetches.append(self.fetched.popleft())
        self._deliver(self.batcher.image_fetched(*self.seen_fetches[-1]))

    def _repeat(self):
        """Any earlier message comes again, of this epoch or of a lost one."""
        if self.seen_results:
            assert self.batcher.step_finished(*self.rng.choice(self.seen_results)) == []
        if self.seen_fetches:
            assert self.batcher.image_fetched(*self.rng.choice(self.seen_fetches)) == []

    def _lose_epoch(self):
        """A stage or the scheduler is lost with all that it held. Results under way still arrive, late."""
        suspects, lost = self.batcher.in_pipeline(), self.open
        self.batcher, self.open = Batcher(self.limits, self.batcher.epoch + 1, self.batcher.counters), []
        for state in (self.cache, self.held, self.attended, self.histories, self.steps, self.orders, self.fetching):
            state.clear()
        self.totals["epochs lost"] += 1
        for sequence in self.rng.sample(lost, len(lost)):
            self._resubmit(sequence, suspect=sequence in suspects)
        self._deliver([])

    def _lose_encoder(self):
        self.orders.extend(Release(order.image.key) for order in self.batcher.image_cache.pending_from("encoder"))
        self._deliver(self.batcher.encoder_lost("encoder", "lost"))

    def _resubmit(self, sequence, suspect):
        """As a gateway does, from the tokens that it has received."""
        self.failures[sequence.id] += suspect
        if self.failures[sequence.id] <= 2:
            original, answer = self.answers[sequence.id]
            isolated = self.failures[sequence.id] == 2
            fresh = {"tokens": original.tokens + answer, "blocks": [], "block_hashes": [], "isolated": isolated}
            self.totals["isolated"] += isolated
            self.open.append(dataclasses.replace(original, **fresh))
            self.batcher.add(self.open[-1])

    def _take_order(self):
        order = self.orders.popleft()
        if isinstance(order, Prefetch):
            self.fetching[order.image.key] = order
        else:
            self.held.pop(order.key, None)
            self.fetching.pop(order.key, None)

    def _finish_fetch(self):
        key = self.rng.choice(sorted(self.fetching))
        lost = self.rng.random() < 0.03
        if not lost:
            self.held[key] = self.fetching[key].first_row
        self.fetched.append((self.batcher.epoch, self.fetching.pop(key).ticket, "lost" if lost else ""))

    def _deliver(self, outputs):
        for output in outputs:
            assert output.sequence in self.open, "an output came after the end"
            sequence = output.sequence
            self._check_reading(output)
            if output.token_ids:
                self.answers[sequence.id][1].extend(output.token_ids)
                self.failures[sequence.id] = 0
            if output.finish_reason:
                self.open.remove(sequence)
            if output.finish_reason in (FinishReason.STOP, FinishReason.LENGTH):
                self.complete.add(sequence.id)
            elif output.finish_reason:
                self._resubmit(sequence, suspect=output.finish_reason is FinishReason.ERROR)
        for order in self.batcher.schedule():
            (self.steps if isinstance(order, Step) else self.orders).append(order)
            if isinstance(order, Step):
                extra_rows = sum(chunk.num_guesses + len(chunk.scored_ids) for chunk in order.chunks)
                assert extra_rows <= self.limits.max_extra_logit_rows
                for chunk in order.chunks:  # as the message would hold it
                    if chunk.brings_history:
                        self.sent[order.number, chunk.sequence.id] = chunk.sequence.tokens[
                            chunk.sequence.num_prompt_tokens :
                        ]
                assert sum(len(chunk.token_ids) for chunk in order.chunks) <= self.limits.max_num_batched_tokens
        self.totals["waits for a leader"] += len(self.batcher._followers.shortest_lengths())
        in_pipeline = self.batcher.in_pipeline()
        assert len(in_pipeline) <= 1 or not any(sequence.isolated for sequence in in_pipeline)
        assert len(self.batcher.in_flight) <= self.limits.steps_in_flight
        assert len(self.batcher.running) <= self.limits.max_num_seqs

    def _check_reading(self, output):
        original, answer = self.answers[output.sequence.id]
        inputs = model_inputs(original)
        scores = [score(inputs[: end + 1]) for end in range(len(inputs))]
        if output.finish_reason in (FinishReason.ERROR, FinishReason.IMAGE_LOST):
            return
        if original.scores_prompt and not answer:
            assert list(output.prompt_scores) == list(zip(scores, original.tokens[1:], strict=False))
            self.totals["scored"] += 1
        if original.pooling:
            assert output.embedding == [scores[-1] if original.pooling == "last" else sum(scores) / len(scores)]
            self.totals["pooled"] += 1

    def check(self):
        assert not self.open, "a sequence never ended"
        assert self.batcher.num_running == self.batcher.num_waiting == 0
        assert self.batcher.pool.num_free == self.limits.num_blocks
        assert not self.held
        assert not len(self.batcher.image_cache)
        for sequence, answer in self.answers.values():
            expected = solo_answer(sequence)
            assert answer == (expected if sequence.id in self.complete else expected[: len(answer)])


def simulate(seeds):
    totals = Counter()
    for seed in seeds:
        simulation = Simulation(seed)
        try:
            simulation.run()
            simulation.check()
        except Exception as error:
            error.add_note(f"replay with: make simulate SEEDS='{seed} {seed + 1}'")
            raise
        counters = simulation.batcher.counters
        totals += simulation.totals + Counter(schedules=1, answers=len(simulation.complete), steps=counters.steps)
        totals += Counter({"preemptions": counters.preemptions, "cached tokens": counters.cached_tokens})
        totals += Counter({"guesses": counters.guessed_tokens, "right guesses": counters.accepted_guesses})
    return totals


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])))))
