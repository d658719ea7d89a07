"""The process of a tensor-parallel rank other than the first.

Its orders come over a pipe, where it can sleep while idle: a collective would spin or time out.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import distributed

from ....common.errors import VlmeshError, one_line
from ....common.telemetry.logs import configure_logging
from ....models import open_model
from ....planning.pools import Pools
from ...weights import StageWeights
from ..base import BackendConfig, Batch
from .collectives import join_group
from .decoder import Decoder

_BEAT_S = 0.5
_GRACE_S = 2.0


class Allocation(NamedTuple):
    pools: Pools
    to_profile: bool


class PeakQuery:
    pass


def _beat(heartbeat: Connection) -> None:
    """Ends the process with rank 0, even in the middle of loading or of a collective that will never finish."""
    with contextlib.suppress(OSError):
        while not heartbeat.poll(_BEAT_S):  # all that can come is the pipe's end
            heartbeat.send_bytes(b"")
    time.sleep(_GRACE_S)
    os._exit(0)


def _copy(decoder: Decoder, copies: Connection) -> None:
    """Exports and imports units beside the steps. If it fails, closing the pipe tells rank 0."""
    with copies, contextlib.suppress(EOFError, ConnectionError):
        while True:
            stretches, contents = copies.recv()
            if contents is not None:
                decoder.import_units(stretches, contents)
            copies.send(decoder.export_units(stretches) if contents is None else [])


def _serve(config: BackendConfig, rank: int, orders: Connection, copies: Connection) -> None:
    checkpoint, model = open_model(config.model, config.revision)
    checkpoint.check_revision(config.revision)
    decoder = Decoder(config, StageWeights(checkpoint, model, config.layers, rank, len(config.devices)), rank)
    threading.Thread(target=_copy, args=[decoder, copies], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # rank 0 has closed the pipe, or is gone
        orders.send(decoder.weight_bytes)
        while True:
            match orders.recv():
                case Batch() as batch:
                    hidden = torch.empty(len(batch.cos), config.spec.hidden_size, device=decoder.device)
                    distributed.broadcast(hidden, src=0)
                    decoder.run(batch, hidden)
                case str(store_path):
                    join_group(config.devices, rank, store_path)
                    orders.send(0)
                case Allocation(pools, to_profile):
                    decoder.allocate(pools, to_profile)
                    orders.send(decoder.fallbacks)
                case PeakQuery():
                    orders.send(decoder.peak_bytes())
    decoder.close()
    if distributed.is_initialized():
        distributed.destroy_process_group()


def main(config: BackendConfig, rank: int, orders: Connection, heartbeat: Connection, copies: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to handle
    # Under "spawn" a library's lock, such as tqdm's, is a named semaphore, which is reported as leaked at a kill.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_beat, args=[heartbeat], daemon=True).start()
    configure_logging(f"rank-{rank}", "info")
    try:
        _serve(config, rank, orders, copies)
    except (VlmeshError, torch.OutOfMemoryError) as error:
        orders.send(one_line(error))
        sys.exit(1)
