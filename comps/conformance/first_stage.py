"""stage.proto and a stage's side of membership.proto, with the model's first layer."""

import grpc
import numpy as np

from ..common.rpc.tensors import BFLOAT16
from ..common.rpc.versions import ADAPTERS
from ..v1 import membership_pb2 as mesh_pb
from ..v1 import stage_pb2 as pb
from ..v1 import tensor_pb2
from .checks import Checks, expect, expect_equal, expect_status, skip_unless
from .frames import expect_same
from .stage_rig import IMAGE_ROWS, NUM_BLOCKS, Rig, Rows

_TOKENS = list(range(50, 90))  # more than a block
_OTHERS = list(range(100, 140))

CHECKS = Checks[Rig]()


@CHECKS.add("Capacity", "a stage states what the planner needs in order to size it")
async def _offers(rig: Rig) -> None:
    for name in ("num_ranks", "memory_bytes", "bytes_per_weight", "bytes_per_activation", "bytes_per_kv_value"):
        expect(getattr(rig.status.capacity, name) > 0, f"{name} is unset")
    expect_equal("the number of devices", len(rig.status.devices), rig.status.capacity.num_ranks)


@CHECKS.add("StageStatus.epoch", "given the first layer, it reports STATE_SERVING with that epoch and its pool", 10)
async def _loads(rig: Rig) -> None:
    await rig.assign(first=True)
    expect_equal("the layers", (rig.status.layers.first, rig.status.layers.end), (0, 1))
    expect(rig.status.num_blocks >= NUM_BLOCKS // 2, f"the pool has {rig.status.num_blocks} blocks, and checks need 8")


@CHECKS.add("StepFrame.hidden", "it passes a step on, with [tokens, hidden size] states in the plan's wire dtype")
async def _passes_on(rig: Rig) -> None:
    for code, dtype in (tensor_pb2.DTYPE_FLOAT32, np.dtype(np.float32)), (tensor_pb2.DTYPE_BFLOAT16, BFLOAT16):
        await rig.assign(first=True, wire_dtype=code)
        expect_equal("the dtype", (await rig.forward(Rows(_TOKENS))).dtype, dtype)
        sent = await rig.send(Rows(_TOKENS, fields={"sampling": {"seed": 3}}), ended_sequence_ids=[9])
        expect((await rig.receive())[0] == sent, "the step was changed on its way")


@CHECKS.add("Chunk.num_past", "the keys and values of earlier tokens are in the blocks, wherever those lie")
async def _remembers(rig: Rig) -> None:
    await rig.assign(first=True)
    whole = await rig.forward(Rows(_TOKENS))
    alone = await rig.forward(Rows(_TOKENS[25:], shift=25))
    await rig.forward(Rows(_TOKENS[:25], blocks=(5, 2)))
    await rig.forward(Rows(_OTHERS))
    rest = [await rig.forward(Rows(_TOKENS[start:end], start, (5, 2))) for start, end in ((25, 39), (39, 40))]
    expect_same(np.concatenate(rest), whole[25:], alone, "a prompt in chunks gives other states than in one")


@CHECKS.add("Chunk.adapter", "it applies to that chunk's rows alone, and a name that the stage lacks fails the step")
async def _adapts(rig: Rig) -> None:
    skip_unless(ADAPTERS in rig.status.features and rig.status.adapters, "it needs an adapter")
    await rig.assign(first=True)
    adapted = Rows(_TOKENS, blocks=(2, 3), fields={"adapter": min(rig.status.adapters)})
    plain, alone = await rig.forward(Rows(_TOKENS)), await rig.forward(adapted)
    await rig.send(Rows(_TOKENS, fields={"adapter": "not " + max(rig.status.adapters, key=len)}))
    expect((await rig.receive())[0].error, "a step with an unknown adapter has no error")
    skip_unless(not np.array_equal(plain, alone), "its adapter does not change the first layer")
    mixed = np.split(await rig.forward(Rows(_TOKENS), adapted), 2)
    expect_same(mixed[0], plain, alone, "a chunk without an adapter gives other states beside one with it")
    expect_same(mixed[1], alone, plain, "a chunk with an adapter gives other states beside one without it")


@CHECKS.add("Step.chunks", "their tokens are the step's rows, in order, and each attends to its own sequence")
async def _batches(rig: Rig) -> None:
    await rig.assign(first=True)
    apart = [await rig.forward(Rows(tokens)) for tokens in (_TOKENS[:20], _OTHERS[:20])]
    mixed = await rig.forward(Rows(_TOKENS[:20] + _OTHERS[:20]))
    together = await rig.forward(Rows(_TOKENS[:20], blocks=(3,)), Rows(_OTHERS[:20], blocks=(4,)))
    expect_same(together, np.concatenate(apart), mixed, "two sequences in one step give other states than apart")


@CHECKS.add("Stage.Run", "steps of another epoch, and repeated ones, are dropped")
async def _drops(rig: Rig) -> None:
    await rig.assign(first=True)
    await rig.forward(Rows(_TOKENS))
    for stale in {"number": 1}, {"number": 2, "epoch": rig.epoch - 1}, {"number": 2, "epoch": rig.epoch + 1}:
        await rig.send(Rows(_TOKENS[:3]), **stale)
    await rig.forward(Rows(_TOKENS))


@CHECKS.add("Stage.Run", "a missing step, or malformed frames, end the link with INVALID_ARGUMENT")
async def _refuses(rig: Rig) -> None:
    await rig.assign(first=True)
    await rig.send(Rows(_TOKENS), number=2)
    await rig.link.done_writing()
    await expect_status(grpc.StatusCode.INVALID_ARGUMENT, rig.link, "step 2 without step 1")
    await rig.assign(first=True)
    await rig.link.write(pb.StepFrame(hidden=tensor_pb2.TensorFrame(data=b"1234")))
    await rig.link.done_writing()
    await expect_status(grpc.StatusCode.INVALID_ARGUMENT, rig.link, "a first frame without a step")


@CHECKS.add("Step.error", "a stage sets it for a step that it cannot compute, and goes on with the next")
async def _fails_a_step(rig: Rig) -> None:
    await rig.assign(first=True)
    await rig.send(Rows(_TOKENS[:3], blocks=(rig.status.num_blocks,)))
    step, hidden = await rig.receive()
    expect(step.error and hidden is None, "a step with a block outside the pool was computed")
    await rig.forward(Rows(_TOKENS))


@CHECKS.add("Assignment.epoch", "it ignores one that is not greater than an earlier one, and counts its steps")
async def _keeps_its_epoch(rig: Rig) -> None:
    await rig.assign(first=True)
    await rig.forward(Rows(_TOKENS))
    for epoch in (rig.epoch - 1, rig.epoch):
        rig.scheduler.send(assignment={"epoch": epoch})
    await rig.prefetch("lost", 1)  # directives are read in order, so it has now seen both
    await rig.forward(Rows(_TOKENS))
    await rig.scheduler.until(lambda: (rig.status.last_step_received, rig.status.last_step_finished) == (2, 2))


@CHECKS.add("PrefetchResult", "stage 0 answers a prefetch, with an error if the encoder lacks the image")
async def _prefetches(rig: Rig) -> None:
    await rig.assign(first=True)
    expect((await rig.prefetch("lost", 1)).error, "it claims an image that the encoder does not have")
    expect_equal("the error", (await rig.prefetch("cat", 2)).error, "")


@CHECKS.add("ImageSlice", "its rows take their embeddings from the prefetched image, and stage 0 clears the field")
async def _uses_images(rig: Rig) -> None:
    skip_unless(not rig.spec.cross_layers, "the model has cross-attention")
    await rig.assign(first=True)
    await rig.prefetch("cat", 1)
    await rig.prefetch("dog", 2)
    cat = await rig.forward(Rows(_TOKENS[:8]), images=[pb.ImageSlice(key="cat", step_row=2, num_rows=IMAGE_ROWS)])
    dog = await rig.forward(Rows(_TOKENS[:8]), images=[pb.ImageSlice(key="dog", step_row=2, num_rows=IMAGE_ROWS)])
    head = await rig.forward(Rows(_TOKENS[:2] + _OTHERS[:2]), images=[pb.ImageSlice(key="cat", step_row=2, num_rows=2)])
    await rig.send(Rows(_OTHERS[:4], 4), images=[pb.ImageSlice(key="cat", image_row=2, num_rows=4)])
    step, tail = await rig.receive()
    expect(tail is not None and not step.images, "the step has no states, or still has its images")
    assert tail is not None
    expect_same(np.concatenate([head, tail]), cat, dog, "an image in two slices, over other tokens, gives other states")


@CHECKS.add(
    "Step.new_images", "their rows follow the tokens' in the hidden states, while a later stage has cross-attention"
)
async def _passes_images_on(rig: Rig) -> None:
    skip_unless(any(rig.spec.cross_layers), "the model has no cross-attention after its first layer")
    await rig.assign_full_profile(first=True)
    await rig.prefetch("cat", 1)
    view = pb.View(step_row=2, num_rows=6, keys=["cat"])
    image = pb.NewImage(key="cat", num_rows=IMAGE_ROWS)
    await rig.send(Rows(_TOKENS[:8]), new_images=[image], held_images=["cat"], views=[view])
    step, hidden = await rig.receive()
    expect(hidden is not None and list(step.new_images) == [image], f"the image was not passed on: {step.error}")
    assert hidden is not None
    expect_same(hidden[8:], rig.image("cat"), rig.image("dog"), "the rows after the tokens' are not the encoder's")


@CHECKS.add("Release", "it drops the image's embeddings")
async def _releases(rig: Rig) -> None:
    await rig.assign(first=True)
    await rig.prefetch("cat", 1)
    await rig.scheduler.until(lambda: rig.status.num_images == 1)
    rig.scheduler.send(release={"epoch": rig.epoch, "key": "cat"})
    await rig.scheduler.until(lambda: rig.status.num_images == 0)


@CHECKS.add("LinkFailure", "a stage that cannot reach the next one reports it")
async def _reports_link(rig: Rig) -> None:
    await rig.assign(first=True)
    rig.breaks_links = True
    await rig.send(Rows(_TOKENS))
    expect_equal("its epoch", (await rig.report("link_failure")).epoch, rig.epoch)


@CHECKS.add("Assignment.layers", "if they are unset, the stage goes on standby")
async def _stands_by(rig: Rig) -> None:
    rig.epoch += 1
    rig.scheduler.send(assignment={"epoch": rig.epoch})
    await rig.scheduler.until(
        lambda: (rig.status.epoch, rig.scheduler.status.state) == (rig.epoch, mesh_pb.STATE_STANDBY)
    )
    expect(not rig.status.HasField("layers"), "it still reports layers")


@CHECKS.add("Directive.preload", "a standby loads the layers, reports them as preloaded, and asks for that place", 10)
async def _preloads(rig: Rig) -> None:
    assignment = rig.assignment(first=False)
    rig.scheduler.send(preload=assignment)
    await rig.scheduler.until(lambda: rig.status.preloaded == assignment.layers)
    expect_equal("the place", rig.status.index, assignment.index)
