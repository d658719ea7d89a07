"""OpenVINO GenAI's continuous batching in its fastest settings. For each job it prints output tokens per second."""

import json
import sys
import time

import openvino_genai as genai

folder, threads = sys.argv[1:]
scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 1024
properties = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64,
    "KV_CACHE_PRECISION": "f16",
    "INFERENCE_NUM_THREADS": int(threads),
}
pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

for line in sys.stdin:
    job = json.loads(line)
    prompts, clients = job["prompts"], job["clients"]
    config = genai.GenerationConfig(max_new_tokens=job["max_tokens"], ignore_eos=True, apply_chat_template=False)
    started = time.perf_counter()
    for first in range(0, len(prompts), clients):
        batch = prompts[first : first + clients]
        pipeline.generate(batch, [config] * len(batch))
    print(len(prompts) * job["max_tokens"] / (time.perf_counter() - started), flush=True)
