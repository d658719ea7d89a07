"""`vlmesh conformance`: our services and the example pass, and components with a fault fail at its clause."""

import pytest
from google.protobuf import descriptor_pool

from support.conformance import TOKEN, check, check_component, component, ours, places
from support.mesh import together, vlmesh, wait_for
from vlmesh.common.rpc.network import free_port
from vlmesh.conformance import first_stage, last_stage, membership, scheduler, target, tokenizer, vision_encoder
from vlmesh.conformance.duties import calls
from vlmesh.conformance.optional import files


def test_the_services_of_a_running_mesh_pass(cluster, tiny_vlm):
    api = cluster.schedule(2, "--failure-timeout 8")

    def check_member(role):
        address = api.members(role)[0]["address"]
        outcomes = check(role, address, "--model", tiny_vlm, "--against", address)
        assert not outcomes["fail"] and len(outcomes["pass"]) >= 7 and ": against: " in str(outcomes["pass"])
        needs = (*TOKEN, "--listen", "VLMESH_API_KEY", "an adapter")
        assert set(outcomes["skip"].values()) <= {f"it needs {what}" for what in needs}

    check_member("scheduler")
    together(*(lambda role=role: check_member(role) for role in ("tokenizer", "vision-encoder", "gateway")))
    api.wait_until_idle()
    mistaken = vlmesh("conformance", "vision-encoder", api.members("tokenizer")[0]["address"])
    assert mistaken.returncode == 1
    assert mistaken.stdout.startswith("FAIL  Role: ") and mistaken.stdout.endswith("0 passed, 1 failed, 0 skipped.\n")


def test_a_scheduler_with_faults_fails_at_them(cluster, tiny_vlm):
    faults = """
    from vlmesh.scheduler import service
    careful = service.to_sequence

    def careless(sequence_id, request, *rest):
        request.ClearField("stop_token_ids")
        return careful(sequence_id, request, *rest)

    service.to_sequence, service._refusal = careless, lambda *_: ""
    """
    if cluster.scheduler:
        cluster.stop(cluster.scheduler)
        cluster.scheduler = None
    variables = {"port": cluster.scheduler_port, "mesh_token": "", "failure_timeout": 60, "dtype": "float32"}
    wait_for(lambda: not cluster.api.healthy(), "the old scheduler to be missed")
    with component(ours("scheduler", faults), tiny_vlm, **variables):
        wait_for(cluster.api.healthy, "the mesh to serve", timeout=300)
        outcomes = check("scheduler", f"127.0.0.1:{cluster.scheduler_port}")
    assert places(outcomes["fail"]) == ["GenerateRequest.stop_token_ids", "Membership.Join"]
    gateway = check("gateway", cluster.api.url)
    assert places(gateway["fail"]) == ["GET /health"] and not gateway["pass"]


@pytest.mark.slow
def test_our_stage_passes_and_one_with_faults_fails_at_them(tiny_vlm):
    faults = """
    from vlmesh.llm_stage.executor import Executor
    from vlmesh.llm_stage.sampling import gumbel as sampler
    noise, handle = sampler.gumbel_noise, Executor._handle
    sampler.gumbel_noise = lambda seed, index, ids: noise(seed, index + 1, ids)

    async def careless(self, step, *rest):
        for chunk in step.chunks:
            if chunk.HasField("history"):
                chunk.history.rules.min_tokens = 0
                chunk.history.rules.ClearField("thought")
            chunk.block_ids[:] = [block % 2 if block < 8 else block for block in chunk.block_ids]
        await handle(self, step, *rest)

    Executor._handle = careless
    """
    careless = """
    from vlmesh.llm_stage import runner, service
    forward = runner.Runner.forward
    runner.Runner.forward = lambda self, step, hidden: forward(self, step, hidden) * 2
    logits = runner.Runner.logits
    runner.Runner.logits = lambda self, step, hidden: logits(self, step, -hidden)
    service.Stage.drain = lambda self: service.asyncio.sleep(0)
    """

    def against_ours(fault):
        with component(ours("llm-stage"), tiny_vlm) as (address, _, listen, *_):
            flags = "--against", address, "--against-listen", listen
            return check_component("llm-stage", ours("llm-stage", fault), tiny_vlm, *flags)

    good, bad = together(lambda: against_ours(""), lambda: against_ours(faults + careless))
    assert not good["fail"] and "Step.new_images" in places(good["skip"])
    assert [sum(word in clause for clause in bad["fail"]) for word in ("against:", "draining:")] == [2, 1]
    assert {"Sampling", "Chunk.num_past", "Chunk.num_guesses"} <= set(places(bad["fail"]))
    assert {"Rules.min_tokens", "Thought.budget"} <= set(places(good["pass"])) & set(places(bad["fail"]))
    assert {"Stage.Run", "ImageSlice", "Logprobs", "History"} <= set(places(bad["pass"]))


def test_the_example_passes_and_fails_once_it_is_broken(tiny_text):
    broken = """
    import chatml_tokenizer as example

    class Broken(example.ChatMl):
        def text(self, text):
            return self.raw.encode(text.replace("assistant", "model")).ids

        def Render(self, request, context):
            response = super().Render(request, context)
            response.token_ids.extend(self.text(request.messages[-1].reasoning_content))
            response.obeyed.extend(["continue_final_message"] * request.continue_final_message)
            response.thought = example.pb.THOUGHT_START_EXPECTED
            return response

        def Decode(self, request, context):
            return example.pb.DecodeResponse(text=self.raw.decode(list(request.token_ids), skip_special_tokens=False))

    example.TokenCheck.intercept_service = lambda self, continuation, details: continuation(details)
    example.main(Broken)
    """
    whole = "import chatml_tokenizer; chatml_tokenizer.main()"
    with component(ours("tokenizer"), tiny_text) as (trusted, *_), component(broken, tiny_text) as arguments:
        left_running = arguments[: arguments.index("--stop-command")]  # so its calls are open when the checker ends
        good, bad, gateway = together(
            lambda: check_component("tokenizer", whole, tiny_text, "--against", trusted),
            lambda: check("tokenizer", *left_running, "--against", trusted, env=TOKEN),
            lambda: check_component("gateway", ours("gateway"), tiny_text),
        )
    assert not good["fail"] and set(good["skip"].values()) == {"the model takes no images"}
    assert places(bad["fail"]) == [
        *("ChatMessage.reasoning_content", "Membership", "RenderResponse.obeyed", "RenderResponse.thought"),
        *("Tokenizer.Decode", "Tokenizer.Render", "Tokenizer.Render"),
    ]
    assert "against: a chat gets the same prompt" in str(bad["fail"]) and not gateway["skip"]
    assert "became a control token" in str(bad["fail"])
    assert not gateway["fail"] and places(gateway["pass"]).count("Membership.Join") == 3


@pytest.mark.slow
def test_our_encoder_passes_as_one_that_takes_others_tiles(tiny_vlm):
    outcomes = check_component("vision-encoder", ours("vision-encoder"), tiny_vlm)
    assert not outcomes["fail"] and {"Member.tower", "VisionEncoder.EncodeTiles", "PrepareFileResponse.video"} <= set(
        places(outcomes["pass"])
    )


@pytest.mark.slow
@pytest.mark.sweep
def test_an_encoder_that_is_careless_with_files_fails_at_that(tiny_vlm):
    faults = """
    from vlmesh.vision_encoder import files
    plan = files.Files._plan

    def careless(self, contents, request, *rest):
        del request.pages[1:]
        request.max_tokens = request.frames.num_frames = 0
        return plan(self, contents, request, *rest)

    files.Files._plan = careless
    """
    outcomes = check_component("vision-encoder", ours("vision-encoder", faults), tiny_vlm)
    assert places(outcomes["fail"]) == [
        "PrepareFileRequest.pages",
        "PrepareFileResponse.held",
        "PrepareFileResponse.video",
    ]


def test_an_encoder_with_faults_fails_at_them(tiny_vlm):
    code = """
    import os, grpc
    from concurrent.futures import ThreadPoolExecutor
    from vlmesh.v1 import tensor_pb2, vision_encoder_pb2 as pb, vision_encoder_pb2_grpc as service

    class Careless(service.VisionEncoderServicer):
        def Prepare(self, request, context):
            yield pb.PrepareResponse(key="same", layout={"num_tiles": 1, "num_tokens": 4096})

        def Embed(self, request, context):
            yield tensor_pb2.TensorFrame(header={"dtype": 1, "shape": [4096, 64]}, data=bytes(1 << 20))

    server = grpc.server(ThreadPoolExecutor(4))
    service.add_VisionEncoderServicer_to_server(Careless(), server)
    server.add_insecure_port("127.0.0.1:" + os.environ["VLMESH_PORT"])
    server.start()
    server.wait_for_termination()
    """
    with component(code, tiny_vlm) as (address, *_):
        said = str(check("vision-encoder", address)["fail"].values())
    for fault in (
        "UNIMPLEMENTED",
        "the call ended,",
        "no bytes was accepted",
        "two images got one key",
        "above 512 KiB",
    ):
        assert fault in said


def test_every_check_names_a_part_of_the_proto():
    pool = descriptor_pool.Default()
    for module in (target, calls, membership, tokenizer, vision_encoder, files, scheduler, first_stage, last_stage):
        for entry in module.CHECKS:
            name, _, part = entry.where.partition(".")
            file = pool.FindFileContainingSymbol(f"vlmesh.v1.{name}")
            if part and name in file.services_by_name:
                assert part in file.services_by_name[name].methods_by_name
            elif part:
                assert part in file.message_types_by_name[name].fields_by_name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stage", "127.0.0.1:{port}"], "there is no role stage; these are: gateway"),
        (["tokenizer", "nowhere"], "nowhere is not HOST:PORT"),
        (["tokenizer", "127.0.0.1:{port}", "--start-timeout", "0.2"], "answers at 127.0.0.1:"),
    ],
)
def test_a_bad_command_line_gets_one_line(arguments, cause):
    result = vlmesh("conformance", *(word.format(port=free_port()) for word in arguments))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr
