"""The structures and constants of the headers in src/, which document them."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p
from enum import IntEnum

BLOCK = 32
CACHE_LINE = 64


class Finish(IntEnum):
    STORE = 0
    ADD = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4


class Matrix(Structure):
    _fields_ = (("data", c_void_p), *((name, c_int32) for name in ("num_outputs", "num_inputs", "bits", "gated")))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p))


class Layer(Structure):
    _fields_ = (
        *((name, Norm) for name in ("attention_norm", "query_norm", "key_norm", "mlp_norm")),
        *((name, Matrix) for name in ("qkv", "out", "up", "down")),
    )


class Decoder(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("num_layers", "hidden_size", "num_heads", "num_kv_heads", "head_dim")),
        ("activation", c_int32),
        ("epsilon", c_float),
        ("num_blocks", c_int32),
        ("cache", c_void_p),
        ("layers", POINTER(Layer)),
        ("final_norm", Norm),
        ("head", Matrix),
    )


STEP_INDICES = ("num_past", "row_starts", "block_ids", "block_starts", "logit_rows", "state_rows")


class Step(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("num_rows", "num_chunks", "num_block_ids", "num_logit_rows", "num_state_rows")),
        *((name, c_void_p) for name in ("cos", "sin", *STEP_INDICES, "hidden", "logits", "states")),
    )
