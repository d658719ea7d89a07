"""Logits that stay on the GPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .....v1.sequence_pb2 import Logprobs, Sampling
from ....sampling import gumbel
from ....sampling.logits import HostLogits, Logits, Pick, Score
from ....sampling.rules import Changes, Edits
from ..transfers import download, upload
from .kernels import gumbel as kernel

_NO_TOKEN = -1
_MAX_JOINT_TOP_K = 1024


class DeviceLogits(Logits):
    def __init__(self, rows: Tensor) -> None:
        self._rows, self.vocab_size = rows, rows.shape[1]

    @torch.inference_mode()
    def pick(self, picks: Sequence[Pick]) -> list[int]:
        logits = self._take([pick.row for pick in picks])
        if edits := {turn: pick.edits for turn, pick in enumerate(picks) if pick.edits}:
            logits = _edited(logits, edits)
        top_k = [pick.sampling.top_k if pick.sampling.top_k < self.vocab_size else 0 for pick in picks]
        integers = [(pick.sampling.seed, pick.position, k) for pick, k in zip(picks, top_k, strict=True)]
        floats = np.array([(p.sampling.temperature, p.sampling.top_p, _floor(p.sampling)) for p in picks], np.float32)
        on_device = upload(np.array(integers, np.uint64).view(np.int64), logits.device)
        kth = _kth_largest(logits, top_k, on_device[:, 2])
        token_ids: list[int] = kernel.pick(logits, on_device, upload(floats, logits.device), kth).tolist()
        if _NO_TOKEN in token_ids:
            raise FloatingPointError(gumbel.NOT_FINITE)
        for turn, pick in enumerate(picks):
            if 0 < pick.sampling.typical_p < 1:  # it needs a sort, and is rare
                token_ids[turn] = gumbel.sample(download(logits[turn]), pick.sampling, pick.position)
        return token_ids

    @torch.inference_mode()
    def logprobs(self, scores: Sequence[Score]) -> list[Logprobs]:
        logprobs = self._take([score.row for score in scores]).log_softmax(1, torch.float32)
        if max(score.token_id for score in scores) >= self.vocab_size:  # on a GPU it would end the process
            raise IndexError("a scored token is outside the vocabulary")
        own = logprobs.gather(1, upload(np.array([[score.token_id] for score in scores]), logprobs.device))
        top = logprobs.topk(min(max(score.num_top for score in scores), self.vocab_size))
        values, top_ids, entries = download(torch.cat([own, top.values], 1)), top.indices.cpu().numpy(), []
        if np.isnan(values).any():
            raise FloatingPointError(gumbel.NOT_FINITE)
        for score, row, ids in zip(scores, values, top_ids, strict=True):
            order = np.lexsort((ids, -row[1:]))[: score.num_top]
            entries.append(Logprobs(logprob=row[0], top_ids=ids[order].tolist(), top_logprobs=row[1:][order].tolist()))
        return entries

    def select(self, rows: Sequence[int]) -> "DeviceLogits":
        return DeviceLogits(self._take(list(rows)))

    def _take(self, rows: list[int]) -> Tensor:
        if rows == list(range(len(self._rows))):
            return self._rows
        return self._rows[upload(np.array(rows), self._rows.device)]


def _kth_largest(logits: Tensor, top_k: list[int], on_device: Tensor) -> Tensor:
    """-inf where k is 0. A large k is found alone, or one request would have every row sorted, in unplanned memory."""
    kth = torch.full((len(top_k),), -math.inf, device=logits.device)
    if most := max(k if k <= _MAX_JOINT_TOP_K else 0 for k in top_k):
        best = logits.topk(most).values.gather(1, on_device[:, None].clamp(1, most) - 1)[:, 0]
        kth = torch.where(on_device > 0, best, kth)
    for row, k in enumerate(top_k):
        if k > _MAX_JOINT_TOP_K:
            kth[row] = logits[row].topk(k, sorted=False).values.min()
    return kth


def _floor(sampling: Sampling) -> float:
    return max(math.log(sampling.min_p), -gumbel.NOISE_SPAN) if sampling.min_p else -gumbel.NOISE_SPAN


def _edited(logits: Tensor, edits: dict[int, Edits]) -> Tensor:
    """`Edits.apply` for several rows at once."""
    logits, device = logits.to(torch.float32, copy=True), logits.device
    flat = logits.view(-1)

    def joined(changes: list[Changes]) -> tuple[Tensor, Tensor]:
        places = [own.token_ids + row * logits.shape[1] for row, own in zip(edits, changes, strict=True)]
        return upload(np.concatenate(places), device), upload(np.concatenate([c.amounts for c in changes]), device)

    places, amounts = joined([own.added for own in edits.values()])
    flat[places] += amounts
    places, amounts = joined([own.divided for own in edits.values()])
    flat[places] = torch.where((old := flat[places]) > 0, old / amounts, old * amounts).nan_to_num(math.nan)
    places, amounts = joined([own.subtracted for own in edits.values()])
    flat[places] -= amounts
    for row, own in edits.items():
        if own.allowed is not None:
            logits[row].masked_fill_(~upload(own.allowed, device), -math.inf)
    return logits


def check_sampling(dtype: torch.dtype, vocab_size: int, device: torch.device) -> None:
    """Compiles all that sampling needs, and raises if it picks other tokens than the host."""
    rows = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (2, vocab_size))).to(dtype)
    ours, hosts = DeviceLogits(rows.to(device)), HostLogits(rows.float().numpy())
    for edits in (None, Edits.for_trial(vocab_size)):
        picks = [Pick(1, Sampling(temperature=0.7, top_k=20, top_p=0.8, seed=1), 5, edits), Pick(0, Sampling(), 5)]
        if ours.pick(picks) != hosts.pick(picks):
            raise ArithmeticError("it picks other tokens than the host")
    ours.logprobs([Score(0, 0, 1)])
