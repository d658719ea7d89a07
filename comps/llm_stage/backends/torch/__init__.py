"""The torch back end: the default on CUDA, and the readable reference on a CPU."""

from .decoder import Decoder
from .ranks import RankGroup

__all__ = ["Decoder", "RankGroup"]
