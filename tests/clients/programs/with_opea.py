"""Runs OPEA's orchestrator over /v1/lvm, and prints the answers. Arguments: port, PNG file."""

import asyncio
import base64
import json
import sys
from pathlib import Path

from comps.cores.proto.docarray import LLMParams, MetadataTextDoc

from comps import LVMDoc, LVMSearchedMultimodalDoc, MicroService, ServiceOrchestrator, ServiceType, TextDoc

port, path = sys.argv[1:]
image = base64.b64encode(Path(path).read_bytes()).decode()
lvm = MicroService(
    "lvm", host="127.0.0.1", port=int(port), endpoint="/v1/lvm", use_remote_service=True, service_type=ServiceType.LVM
)
orchestrator = ServiceOrchestrator().add(lvm)


async def ask(document, **parameters):
    results, _ = await orchestrator.schedule(document.model_dump(), LLMParams(**parameters))
    return results[lvm.name]


async def main():
    question = LVMDoc(image=image, prompt="What colour is the circle?")
    frame = {"b64_img_str": image, "transcript_for_inference": "a flag", "video_id": "v", "source_video": "v.mp4"}
    found = LVMSearchedMultimodalDoc(
        retrieved_docs=[TextDoc(text="a flag")],
        initial_query=question.prompt,
        metadata=[frame | {"time_of_frame_ms": 1500.0}],
    )
    chunks = [chunk.decode() async for chunk in (await ask(question)).body_iterator]  # it streams unless told not to
    return {
        "text": TextDoc(**await ask(question, stream=False)).text,
        "chunks": chunks,
        "pieces": [orchestrator.extract_chunk_str(chunk) for chunk in chunks],
        "retrieved": MetadataTextDoc(**await ask(found, stream=False, max_new_tokens=24)).model_dump(),
    }


print(json.dumps(asyncio.run(main())))
