"""scheduler.proto, and the scheduler's side of membership.proto. It must lead a mesh that serves, and is idle."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from ..component import channels
from ..v1 import membership_pb2 as mesh_pb
from ..v1 import membership_pb2_grpc, scheduler_pb2_grpc, sequence_pb2
from ..v1 import scheduler_pb2 as pb
from .checks import BlockedError, Checks, cancelling, expect, expect_equal, expect_status, skip_unless
from .noise import expect_noise_token, noise_only
from .target import Target

_PROMPT = [10, 11, 12, 13, 14]
_SEED = 7
_NOWHERE = "127.0.0.1:0"  # nobody calls a gateway, and nobody could call this one


class Scheduler:
    def __init__(self, target: Target) -> None:
        self._members = membership_pb2_grpc.MembershipStub(target.channel)
        self._stub = scheduler_pb2_grpc.SchedulerStub(target.channel)
        self.mesh = mesh_pb.Mesh()
        self.timeout_s = target.settings.timeout
        self.failure_timeout_s = 0.0

    async def describe(self) -> mesh_pb.Mesh:
        self.mesh = await self._members.Describe(mesh_pb.DescribeRequest(), metadata=channels.credentials())
        return self.mesh

    async def until(self, condition: Callable[[mesh_pb.Mesh], object]) -> None:
        while not condition(await self.describe()):  # noqa: ASYNC110 (there is nothing to wait on but the answer)
            await asyncio.sleep(0.05)

    def watch(self) -> Any:
        return self._members.Watch(mesh_pb.WatchRequest(), metadata=channels.credentials())

    @contextlib.asynccontextmanager
    async def joined(self, **fields: Any) -> AsyncIterator[tuple[Any, str]]:
        """As a gateway, which takes no work from the mesh."""
        fields = {"role": mesh_pb.ROLE_GATEWAY, "state": mesh_pb.STATE_SERVING, "address": _NOWHERE, **fields}
        member = mesh_pb.Member(incarnation=secrets.token_hex(8), **fields)
        with cancelling(self._members.Join(metadata=channels.credentials())) as call:
            await call.write(mesh_pb.Report(status=member))
            yield call, member.incarnation

    def submit(self, **fields: Any) -> Any:
        fields = {"prompt_ids": _PROMPT, "max_tokens": 6, "sampling": noise_only(_SEED), **fields}
        return self._stub.Generate(
            pb.GenerateRequest(request_id="conformance", **fields), metadata=channels.credentials()
        )

    async def generate(self, **fields: Any) -> list[pb.GenerateResponse]:
        return [response async for response in self.submit(**fields)]

    async def needs_full_profile(self) -> None:
        skip_unless((await self.generate(max_tokens=1))[0].version, "its GenerateResponse.version is 0")
        stages = [member.stage for member in self.mesh.members if member.stage.HasField("layers")]
        skip_unless(all(stage.step_version for stage in stages), "a stage has step_version 0")


def _tokens(responses: list[pb.GenerateResponse], first_index: int = 0) -> list[int]:
    """Without repeats, as a gateway takes them."""
    tokens: dict[int, int] = {}
    for response in responses:
        for index, token_id in enumerate(response.token_ids, response.index):
            expect(index <= first_index + len(tokens), f"token {index} came before token {first_index + len(tokens)}")
            expect(tokens.get(index, token_id) == token_id, f"token {index} was taken back")
            if index >= first_index:
                tokens[index] = token_id
    return list(tokens.values())


def _lists(incarnation: str, mesh: mesh_pb.Mesh) -> bool:
    return any(member.incarnation == incarnation for member in mesh.members)


CHECKS = Checks[Scheduler]()


@CHECKS.add("Membership.Watch", "a pulse at once, with a term, an incarnation and the failure timeout")
async def _pulses(scheduler: Scheduler) -> None:
    with cancelling(scheduler.watch()) as call:
        pulse = await call.read()
    if not pulse.term:
        raise BlockedError("its term is 0, so it is on standby; check the one that leads")
    expect(pulse.incarnation and pulse.failure_timeout_s > 0, f"the pulse is {pulse}")
    scheduler.failure_timeout_s = pulse.failure_timeout_s


@CHECKS.add("Membership.Describe", "it gives the model, and the members in the order that a request passes them")
async def _describes(scheduler: Scheduler) -> None:
    mesh = await scheduler.describe()
    if mesh.unavailable:
        raise BlockedError(f"the mesh must serve, but {mesh.unavailable}")
    model = mesh.model
    expect(mesh.epoch and model.revision and model.vocab_size and model.max_model_len, f"the model is {model}")
    layers = [member.stage.layers for member in mesh.members if member.stage.HasField("layers")]
    ends = [0, *(span.end for span in layers)]
    expect_equal("the stages' first layers", [span.first for span in layers], ends[:-1] or [0])
    expect(any(member.role == mesh_pb.ROLE_SCHEDULER for member in mesh.members), "it does not list itself")


@CHECKS.add("Membership.Join", "a service is a member for as long as the call is open, and a gateway gets the Mesh")
async def _admits(scheduler: Scheduler) -> None:
    async with scheduler.joined() as (call, incarnation):
        expect_equal("the first directive", (await call.read()).WhichOneof("kind"), "mesh")
        expect(_lists(incarnation, await scheduler.describe()), "Describe does not list the new member")
    await scheduler.until(lambda mesh: not _lists(incarnation, mesh))


@CHECKS.add("Membership.Join", "a service with another model revision gets FAILED_PRECONDITION")
async def _refuses_member(scheduler: Scheduler) -> None:
    async def join() -> None:
        async with scheduler.joined(**other) as (call, incarnation):
            with cancelling(asyncio.ensure_future(call.read())) as ended:
                while not ended.done() and not _lists(incarnation, await scheduler.describe()):
                    await asyncio.wait([ended], timeout=0.05)
                if ended.done():
                    ended.result()

    other = {"role": mesh_pb.ROLE_TOKENIZER, "state": mesh_pb.STATE_LOADING, "model_revision": "another"}
    await expect_status(grpc.StatusCode.FAILED_PRECONDITION, join(), "such a tokenizer")


@CHECKS.add("Membership.Join", "a silent member is expelled, and pulses go on meanwhile")
async def _expels(scheduler: Scheduler) -> None:
    skip_unless(
        0 < 2 * scheduler.failure_timeout_s < scheduler.timeout_s, "--timeout must be twice the failure timeout"
    )
    with cancelling(scheduler.watch()) as watch:
        async with scheduler.joined() as (_, incarnation):
            await scheduler.until(lambda mesh: _lists(incarnation, mesh))
            for _ in range(3):
                expect(isinstance(await watch.read(), mesh_pb.Pulse), "Watch ended")
            await scheduler.until(lambda mesh: not _lists(incarnation, mesh))


@CHECKS.add("Scheduler.Generate", "the first response has no tokens, and only the last has a finish reason")
async def _streams(scheduler: Scheduler) -> None:
    responses = await scheduler.generate()
    expect(not responses[0].token_ids, "the first response has tokens")
    reasons = [response.finish_reason for response in responses]
    expect_equal("the finish reasons", reasons, [0] * (len(reasons) - 1) + [pb.FINISH_REASON_LENGTH])
    expect_equal("the tokens for max_tokens 6", len(_tokens(responses)), 6)


@CHECKS.add("GenerateResponse.fed", "if it is set, the other responses come in the gateway's feed, with their tag")
async def _feeds(scheduler: Scheduler) -> None:
    whole = _tokens(await scheduler.generate())
    async with scheduler.joined() as (joined, incarnation):
        await joined.read()
        call = scheduler.submit(feed={"incarnation": incarnation, "tag": 5})
        skip_unless((await call.read()).fed, "it answers on the call, as it may")
        responses: list[pb.GenerateResponse] = []
        while not (responses and responses[-1].finish_reason):
            responses += (await joined.read()).feed.responses
    expect_equal("the tags", {response.tag for response in responses}, {5})
    expect_equal("the tokens", _tokens(responses), whole)


@CHECKS.add("Sampling", "each of several sequences gets the tokens of its own seed and index")
async def _samples(scheduler: Scheduler) -> None:
    prompts = [_PROMPT * (1 + 3 * seed) for seed in range(4)]
    calls = [scheduler.generate(prompt_ids=prompt, sampling=noise_only(seed)) for seed, prompt in enumerate(prompts)]
    for seed, responses in enumerate(await asyncio.gather(*calls)):
        expect(tokens := _tokens(responses), "there are no tokens")
        for index, token_id in enumerate(tokens, len(prompts[seed])):
            expect_noise_token(token_id, seed, index, scheduler.mesh.model.vocab_size)


@CHECKS.add("GenerateRequest.output_ids", "generation goes on after them, and they count towards max_tokens")
async def _resumes(scheduler: Scheduler) -> None:
    whole = _tokens(await scheduler.generate())
    expect_equal("the rest", _tokens(await scheduler.generate(output_ids=whole[:2], resumed=True), 2), whole[2:])


@CHECKS.add("GenerateRequest.stop_token_ids", "the sequence ends with the first of them that it produces")
async def _stops(scheduler: Scheduler) -> None:
    whole = _tokens(await scheduler.generate())
    responses = await scheduler.generate(stop_token_ids=[whole[2]])
    expect_equal("the tokens", _tokens(responses), whole[: whole.index(whole[2]) + 1])
    expect_equal("the finish reason", pb.FinishReason.Name(responses[-1].finish_reason), "FINISH_REASON_STOP")


@CHECKS.add("Scheduler.Generate", "a sequence that cannot run as given ends with INVALID_ARGUMENT")
async def _refuses_sequence(scheduler: Scheduler) -> None:
    model = scheduler.mesh.model
    outside = sequence_pb2.ImageSpan(key="k", encoder=_NOWHERE, runs=[sequence_pb2.TokenRun(start=4, length=9)])
    cases: dict[str, dict[str, Any]] = {
        "an empty prompt": {"prompt_ids": []},
        "an id outside the vocabulary": {"prompt_ids": [2**31 - 1]},
        "max_tokens beyond the context": {"max_tokens": model.max_model_len},
        "max_tokens 0": {"max_tokens": 0},
        "an image outside the prompt": {"images": [outside]},
    }
    for what, fields in cases.items():
        with cancelling(scheduler.submit(**fields)) as call:
            await expect_status(grpc.StatusCode.INVALID_ARGUMENT, call.read(), what)


@CHECKS.add("Scheduler.Generate", "`may_shorten` lets a long sequence in, and cancelling frees all that it holds")
async def _cancels(scheduler: Scheduler) -> None:
    before = await scheduler.describe()
    skip_unless(not before.load.num_running and not before.load.num_waiting, "other sequences are running")
    with cancelling(scheduler.submit(max_tokens=2**31 - 1, may_shorten=True)) as call:
        while not (await call.read()).token_ids:
            pass
    await scheduler.until(lambda mesh: not mesh.load.num_running and not mesh.load.num_used_blocks)
    steps = scheduler.mesh.load.steps - before.load.steps
    expect(steps < before.model.max_model_len - len(_PROMPT), "it ran on to the end of the context")


@CHECKS.add("GenerateRequest.cache_salt", "sequences that differ in it share no cached block")
async def _salts(scheduler: Scheduler) -> None:
    skip_unless((await scheduler.describe()).takes_cache_salt, "its Mesh.takes_cache_salt is false")
    prompt = (_PROMPT * 60)[: scheduler.mesh.model.max_model_len - 1]
    await scheduler.generate(prompt_ids=prompt, max_tokens=1)
    for _ in range(2):
        responses = await scheduler.generate(prompt_ids=prompt, max_tokens=1, cache_salt=secrets.token_hex(8))
        expect_equal("the cached tokens under a new salt", max(r.num_cached_tokens for r in responses), 0)


@CHECKS.add("GenerateRequest.adapter", "it tells the digest, shares no block with the model, and refuses other digests")
async def _adapts(scheduler: Scheduler) -> None:
    usable = [adapter for adapter in (await scheduler.describe()).adapters if not adapter.unavailable]
    skip_unless(usable, "it needs an adapter")
    prompt, adapter = (_PROMPT * 60)[: scheduler.mesh.model.max_model_len - 1], usable[0]
    fields = {"prompt_ids": prompt, "max_tokens": 1, "cache_salt": secrets.token_hex(8)}
    await scheduler.generate(**fields)
    responses = await scheduler.generate(adapter=adapter.name, **fields)
    expect_equal("the first response's digest", responses[0].adapter_digest, adapter.digest)
    expect_equal("the tokens that it took from the model's cache", max(r.num_cached_tokens for r in responses), 0)
    for what, name, digest in ("another digest", adapter.name, "other"), ("an unknown name", secrets.token_hex(8), ""):
        with cancelling(scheduler.submit(adapter=name, adapter_digest=digest)) as call:
            await expect_status(grpc.StatusCode.FAILED_PRECONDITION, call.read(), what)


@CHECKS.add("FinishReason", "IMAGE_LOST ends a sequence whose embeddings cannot be had")
async def _loses_image(scheduler: Scheduler) -> None:
    encoders = [member for member in scheduler.mesh.members if member.role == mesh_pb.ROLE_VISION_ENCODER]
    skip_unless(encoders, "the mesh has no encoder")
    span = sequence_pb2.ImageSpan(key=secrets.token_hex(32), encoder=encoders[0].address, num_rows=1)
    span.runs.add(start=1, length=1)
    responses = await scheduler.generate(images=[span])
    expect_equal("the finish reason", pb.FinishReason.Name(responses[-1].finish_reason), "FINISH_REASON_IMAGE_LOST")
    expect(not _tokens(responses), "tokens came without the image")


@CHECKS.add("GenerateRequest.rules", "they reach the last stage")
async def _rules(scheduler: Scheduler) -> None:
    await scheduler.needs_full_profile()
    responses = await scheduler.generate(sampling={}, rules={"logit_bias": {42: 1000}})
    expect_equal("the tokens under a bias for 42", _tokens(responses), [42] * 6)


@CHECKS.add("GenerateResponse.logprobs", "one for each token, and once one for each prompt token but the first")
async def _logprobs(scheduler: Scheduler) -> None:
    await scheduler.needs_full_profile()
    responses = await scheduler.generate(sampling={"top_logprobs": 2}, prompt_logprobs=True)
    for response in responses:
        expect_equal("the alternatives", [len(x.top_ids) for x in response.logprobs], [2] * len(response.token_ids))
    counts = [len(response.prompt_logprobs) for response in responses if response.prompt_logprobs]
    expect_equal("the prompt's scores in each response that has some", counts, [len(_PROMPT) - 1])


@CHECKS.add("GenerateRequest.pooling", "the one response after the first has an embedding and FINISH_REASON_LENGTH")
async def _pools(scheduler: Scheduler) -> None:
    await scheduler.needs_full_profile()
    responses = await scheduler.generate(max_tokens=0, pooling=sequence_pb2.POOLING_MEAN)
    shape = [(bool(response.embedding), response.finish_reason) for response in responses]
    expect_equal("(embedding, finish reason)", shape, [(False, 0), (True, pb.FINISH_REASON_LENGTH)])
