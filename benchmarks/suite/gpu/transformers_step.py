"""transformers' `generate` on the same checkpoint, with its defaults. Clients are the rows of one batch."""

import functools

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from .job import DECODING, Job
from .timing import now, seconds_of
from .words import Prompts

_TIMED_STEPS = 16
_PROMPTS_TOGETHER = 4


class _Clock:
    """A streamer. `generate` gives it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        del self.times[0]


def run(job: Job) -> None:
    sizes, prompts = job.sizes, Prompts(job.sizes.vocabulary)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(job.weights, dtype=torch.bfloat16).to(job.device)
    generate = functools.partial(model.generate, eos_token_id=None, pad_token_id=0)

    def batch(count: int, length: int) -> dict[str, torch.Tensor]:
        ids = torch.tensor([prompts.token_ids(length) for _ in range(count)], device=job.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def decode(count: int, sampling: dict[str, float]) -> dict[str, float]:
        """Around the mean context of the mesh's clients."""
        context, clock = sizes.prompt + sizes.output // 2, _Clock()
        inputs = batch(count, context - _TIMED_STEPS // 2)
        generate(**inputs, max_new_tokens=1 + _TIMED_STEPS, streamer=clock, **sampling)
        return job.decoded(count, count * (len(clock.times) - 1), clock.times[-1] - clock.times[0], context)

    def prompt() -> dict[str, float]:
        inputs = batch(_PROMPTS_TOGETHER, sizes.long_prompt)
        seconds = seconds_of(lambda: generate(**inputs, max_new_tokens=1))
        return job.prompted([sizes.long_prompt] * _PROMPTS_TOGETHER, seconds)

    for name, case in DECODING.items():
        job.measure(f"transformers {name}", functools.partial(decode, *case))
    job.measure("transformers prompts", prompt)
