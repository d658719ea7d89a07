"""Going on without something that only makes a stage faster."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from ....common.errors import one_line

log = logging.getLogger(__name__)


@contextlib.contextmanager
def falling_back(what: str, fallbacks: list[str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a driver, a kernel or the compiler may each refuse
        fallbacks.append(f"without {what}: {one_line(error)[:300]}")
        log.warning("this stage is slower than it could be, since it runs %s", fallbacks[-1])
