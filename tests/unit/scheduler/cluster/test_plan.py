"""The defaults that a plan takes from its stages' devices."""

import pytest

from vlmesh.models import llama
from vlmesh.scheduler.cluster.members import Peer
from vlmesh.scheduler.cluster.plan import Plan
from vlmesh.scheduler.runtime.limits import batch_limits
from vlmesh.scheduler.settings import SchedulerSettings
from vlmesh.v1 import membership_pb2 as pb
from vlmesh.v1.tensor_pb2 import DTYPE_BFLOAT16, DTYPE_FLOAT16, DTYPE_FLOAT32

SIZES = {"hidden_size": 64, "intermediate_size": 4096, "num_attention_heads": 4, "max_position_embeddings": 4096}
SPEC = llama.decoder_spec(SIZES | {"num_hidden_layers": 2, "vocab_size": 100})


def stage(on_gpu=True, arithmetic=DTYPE_BFLOAT16, memory=1 << 30):
    widths = {"bytes_per_weight": 2, "bytes_per_activation": 2, "bytes_per_kv_value": 2}
    capacity = pb.Capacity(num_ranks=1, on_gpu=on_gpu, memory_bytes=memory, **widths)
    return Peer(pb.Member(stage={"capacity": capacity, "arithmetic": arithmetic, "num_blocks": 64}))


def plan(*stages, **flags):
    return Plan.make(1, list(stages), SPEC, SchedulerSettings(**flags), None)


@pytest.mark.parametrize(
    ("first", "second", "dtype", "wire"),
    [
        ({}, {}, "auto", DTYPE_BFLOAT16),
        ({"arithmetic": DTYPE_FLOAT16}, {"arithmetic": DTYPE_FLOAT16}, "auto", DTYPE_FLOAT16),
        ({}, {"arithmetic": DTYPE_FLOAT16}, "auto", DTYPE_FLOAT32),
        ({}, {"on_gpu": False}, "auto", DTYPE_FLOAT32),
        ({"arithmetic": None}, {"arithmetic": None}, "auto", DTYPE_FLOAT32),
        ({}, {}, "float32", DTYPE_FLOAT32),
    ],
)
def test_the_wire_is_narrow_only_between_gpus_that_compute_so(first, second, dtype, wire):
    assert plan(stage(**first), stage(**second), dtype=dtype).assignment(0).wire_dtype == wire


def test_gpus_take_larger_steps_but_give_those_up_before_any_context():
    def budget(*stages, **flags):
        return batch_limits(plan(*stages, **flags)).max_num_batched_tokens

    assert [budget(stage()), budget(stage(), stage(on_gpu=False))] == [2048, 1024]
    assert budget(stage(), max_num_batched_tokens=100) == 100
    tight = plan(stage(memory=40_000_000)).workload
    assert (tight.max_step_tokens, tight.context) == (1024, 4096)
