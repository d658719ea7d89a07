"""One stage with all the layers in this process, fed steps directly: no scheduler, gateway or socket."""

import asyncio
import functools
import statistics
import time
from collections.abc import AsyncIterator
from types import SimpleNamespace

import uvloop

from vlmesh.llm_stage.executor import Executor
from vlmesh.llm_stage.image_store import ImageStore
from vlmesh.llm_stage.loader import Loader
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.planning.planner import max_pool_blocks, plan_layers
from vlmesh.planning.pools import BLOCK_SIZE
from vlmesh.scheduler.settings import SchedulerSettings
from vlmesh.v1 import membership_pb2 as pb
from vlmesh.v1.stage_pb2 import Step, StepFrame, StepResult

from .job import DECODING, SHIPPED_SAMPLING, Job
from .words import Prompts

_TIMED_STEPS = 32


class _Stage:
    def __init__(self, job: Job) -> None:
        self._job, self._prompts, self._number = job, Prompts(job.sizes.vocabulary), 0
        self._steps, self._results = asyncio.Queue[Step](), asyncio.Queue[StepResult]()

    async def start(self, **flags: str) -> None:
        checkpoint, model = open_model(self._job.weights)
        settings = StageSettings(**flags | ({} if self._job.on_gpu else {"backend": "torch", "dtype": "bfloat16"}))
        loader, spec, options = Loader(settings, checkpoint, model), model.decoder, SchedulerSettings()
        status = loader.offer()
        self._workload = plan_layers(spec, [status.capacity], options).workload
        assignment = pb.Assignment(
            epoch=1,
            layers={"end": spec.num_layers},
            block_size=BLOCK_SIZE,
            max_model_len=spec.default_context,
            max_num_blocks=max_pool_blocks(spec, options),
            workload=self._workload,
        )
        mesh = SimpleNamespace(report=self._report, leaders=SimpleNamespace(failure_timeout_s=60))
        executor = Executor(loader, ImageStore(spec.hidden_size, self._report, timeout_s=60), mesh, status)
        runner = await executor.load(assignment, is_preload=False)
        await executor.activate(assignment, runner)
        assert not runner.backend.fallbacks, runner.backend.fallbacks
        self._link = asyncio.create_task(executor.Run(self._frames(), None))

    def _report(self, report: pb.Report) -> None:
        self._results.put_nowait(report.result)

    async def _frames(self) -> AsyncIterator[StepFrame]:
        while True:
            yield StepFrame(step=await self._steps.get())

    async def _compute(
        self, chunks: dict[int, list[int]], past: int, room: int, sampling: dict[str, float]
    ) -> tuple[list[int], float]:
        """The next tokens of these sequences, which have `room` tokens of the pool each, and the step's seconds."""
        self._number += 1
        step = Step(epoch=1, number=self._number)
        for sequence, tokens in chunks.items():
            first, end = sequence * -(-room // BLOCK_SIZE), past + len(tokens)
            blocks, own = range(first, first - (-end // BLOCK_SIZE)), sampling | {"seed": sequence}
            step.chunks.add(sequence_id=sequence, num_past=past, num_tokens=len(tokens), block_ids=blocks, sampling=own)
            step.token_ids.extend(tokens)
            step.positions.extend(range(past, end))
        started = time.perf_counter()
        self._steps.put_nowait(step)
        result = await asyncio.wait_for(self._results.get(), 60)
        assert not result.error, result.error
        return list(result.token_ids), time.perf_counter() - started

    async def _fill(self, count: int, length: int, room: int) -> float:
        """Computes that many prompts, in steps as large as the scheduler's."""
        budget, seconds = self._workload.max_step_tokens, 0.0
        together = max(budget // length, 1)
        for first in range(0, count, together):
            for past in range(0, length, budget):
                sequences = range(first, min(first + together, count))
                chunks = {sequence: self._prompts.token_ids(min(budget, length - past)) for sequence in sequences}
                seconds += (await self._compute(chunks, past, room, SHIPPED_SAMPLING))[1]
        return seconds

    async def decode(self, count: int, sampling: dict[str, float]) -> dict[str, float]:
        """Around the mean context of the mesh's clients."""
        context = self._job.sizes.prompt + self._job.sizes.output // 2
        pasts = range(context - _TIMED_STEPS // 2, context + _TIMED_STEPS // 2)
        await self._fill(count, pasts.start, pasts.stop)
        tokens, times = self._prompts.token_ids(count), []
        for past in pasts:
            chunks = {sequence: [token] for sequence, token in enumerate(tokens)}
            tokens, seconds = await self._compute(chunks, past, pasts.stop, sampling)
            times.append(seconds)
        return self._job.decoded(count, count, statistics.mean(times), context)

    async def prompt(self, count: int) -> dict[str, float]:
        length = self._job.sizes.long_prompt
        return self._job.prompted([length] * count, await self._fill(count, length, length))


def run(job: Job) -> None:
    measure(job, "stage", ("tokens_s", "bytes_s", "flop_s"))


def measure(job: Job, side: str, kept: tuple[str, ...] = ("tokens_s",), **flags: str) -> None:
    """The other figures count the bytes and products of the dense model at 16 bits."""
    stage = _Stage(job)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        loop.run(stage.start(**flags))
        works = {name: functools.partial(stage.decode, *case) for name, case in DECODING.items()}
        works["prompts"] = functools.partial(stage.prompt, job.sizes.num_long_prompts)
        for name, work in works.items():
            job.measure(
                f"{side} {name}",
                lambda work=work: {key: value for key, value in loop.run(work()).items() if key in kept},
                warm_up=False,
            )
