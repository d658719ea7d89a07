"""Tensor parallelism inside a stage. The stage's own process is rank 0, and it starts the others."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed

from ....common.errors import VlmeshError
from ....common.rpc.tensors import Array
from ....planning.pools import Pools
from ...weights import StageWeights
from ..base import BackendConfig, Batch, Stretch
from . import worker
from .collectives import join_group
from .decoder import Decoder
from .transfers import upload


class _Rank:
    """Rank 0's hold on another rank."""

    def __init__(self, config: BackendConfig, number: int) -> None:
        self._number = number
        self.orders, their_orders = multiprocessing.Pipe()
        self.heartbeat, their_heartbeat = multiprocessing.Pipe()
        self.copies, their_copies = multiprocessing.Pipe()
        self.heard = time.monotonic()
        self.process = multiprocessing.get_context("spawn").Process(
            target=worker.main, args=(config, number, their_orders, their_heartbeat, their_copies), daemon=True
        )
        try:  # the new process starts by entering this folder, which may be gone, or closed to us as under sudo -u
            os.chdir(os.getcwd())
        except OSError:
            os.chdir("/")
        # Else the new interpreter would look for its first modules in the current folder.
        before, os.environ["PYTHONSAFEPATH"] = os.environ.get("PYTHONSAFEPATH", ""), "1"
        try:
            with their_orders, their_heartbeat, their_copies:
                self.process.start()
        finally:
            os.environ["PYTHONSAFEPATH"] = before

    def reply(self) -> Any:
        """A rank answers its start, and each order but a step, with a number or a list. A string is what went wrong."""
        try:
            reply = self.orders.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            reply = f"it ended with status {self.process.exitcode}"
        if isinstance(reply, str):
            raise VlmeshError(f"rank {self._number}: {reply}")
        return reply

    def failure(self, silence_s: float) -> str:
        name = f"rank {self._number} (pid {self.process.pid})"
        if self.process.exitcode is not None:
            return f"{name} ended with status {self.process.exitcode}"
        with contextlib.suppress(EOFError, OSError):
            while self.heartbeat.poll():
                self.heartbeat.recv_bytes()
                self.heard = time.monotonic()
        return f"{name} was silent for {silence_s:g} s" if time.monotonic() - self.heard > silence_s else ""


class RankGroup(Decoder):
    """Rank 0, which leads the others. A failure in the middle of a step leaves them out of step, so it is final."""

    def __init__(self, config: BackendConfig, weights: StageWeights) -> None:
        self._broken = ""
        self._others: list[_Rank] = []
        # NCCL's monitor polls the store for as long as the group lives.
        self._store_folder = tempfile.TemporaryDirectory(prefix="vlmesh-")
        try:
            for number in range(1, len(config.devices)):
                self._others.append(_Rank(config, number))
            super().__init__(config, weights)
            self.weight_bytes += sum(self._replies())
            self._join(os.path.join(self._store_folder.name, "store"))
        except BaseException:
            self.close()
            raise

    def _join(self, store_path: str) -> None:
        self._send(store_path)
        join_group(self._config.devices, 0, store_path)
        self._replies()
        for rank in self._others:
            rank.heard = time.monotonic()  # it has no heartbeat while it imports torch

    def allocate(self, pools: Pools, to_profile: bool = False) -> None:
        self._send(worker.Allocation(pools, to_profile))
        try:
            super().allocate(pools, to_profile)
        except Exception as error:
            self._broken = f"a tensor-parallel stage could not get ready: {error}"
            for rank in self._others:
                if rank.orders.poll():
                    rank.reply()  # which raises the cause, if that rank failed first
            raise
        for number, lines in enumerate(self._replies(), 1):
            self.fallbacks += [f"{line} (rank {number})" for line in lines if line not in self.fallbacks]

    def peak_bytes(self) -> int | None:
        """Of the fullest rank."""
        self._send(worker.PeakQuery())
        return max(filter(None, [super().peak_bytes(), *self._replies()]), default=None)

    def export_units(self, stretches: Sequence[Stretch]) -> list[bytes]:
        """The ranks' parts of each, one after the other."""
        self._await_prompts()  # the others have then written theirs too, since this rank has summed their parts
        for rank in self._others:
            rank.copies.send((stretches, None))
        try:
            own = super().export_units(stretches)
        finally:
            theirs = [rank.copies.recv() for rank in self._others]
        return [b"".join(parts) for parts in zip(own, *theirs, strict=True)]

    def import_units(self, stretches: Sequence[Stretch], contents: Sequence[bytes]) -> None:
        count = len(self._config.devices)
        if any(len(content) % count for content in contents):
            raise ValueError(f"the contents are not those of {count} ranks")

        def parts(rank: int) -> list[bytes]:
            return [whole[rank * len(whole) // count : (rank + 1) * len(whole) // count] for whole in contents]

        super().import_units(stretches, parts(0))  # first, so that the others get nothing of a wrong size
        for number, rank in enumerate(self._others, 1):
            rank.copies.send((stretches, parts(number)))
        for rank in self._others:
            rank.copies.recv()

    def _compute(self, batch: Batch, hidden: Array) -> Tensor:
        if self._broken:
            raise VlmeshError(self._broken)
        self.images.check(batch)  # before the other ranks hear of it, so that they stay in step
        try:
            self._send(batch)
            on_device = upload(hidden, self.device)
            distributed.broadcast(on_device, src=0)
            return self.run(batch, on_device)
        except Exception as error:
            self._broken = f"a tensor-parallel step failed: {error}"
            raise VlmeshError(self._broken) from error

    def failure(self, silence_s: float) -> str:
        return next(filter(None, (rank.failure(silence_s) for rank in self._others)), self._broken)

    def close(self) -> None:
        for rank in self._others:
            rank.orders.close()  # it then leaves the group, which NCCL wants all to do together
            rank.heartbeat.close()
            rank.copies.close()
        if distributed.is_initialized() and not self._broken:
            super().close()
            distributed.destroy_process_group()
        for rank in self._others:
            rank.process.kill()
            rank.process.join()
        self._store_folder.cleanup()

    def _send(self, order: str | worker.Allocation | worker.PeakQuery | Batch) -> None:
        data = pickle.dumps(order)  # once for all, since a step may hold the states of images
        for rank in self._others:
            rank.orders.send_bytes(data)

    def _replies(self) -> list[Any]:
        return [rank.reply() for rank in self._others]
