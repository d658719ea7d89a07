"""transformers in its fastest dtype. For each picture it prints the seconds to the first token."""

import base64
import io
import json
import sys
import time
import timeit

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

name, threads = sys.argv[1:]
torch.set_num_threads(int(threads))


def product_seconds(dtype: torch.dtype) -> float:
    """Of a product as wide as a tower's."""
    rows, weights = torch.ones(256, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype)
    return min(timeit.repeat(lambda: torch.nn.functional.linear(rows, weights), number=1, repeat=5))


fastest = min((torch.float32, torch.bfloat16, torch.float16), key=product_seconds)
print(f"transformers runs in {fastest}, with {torch.backends.cpu.get_cpu_capability()}", file=sys.stderr)
processor = AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=fastest).eval()

for line in sys.stdin:
    job = json.loads(line)
    started = time.perf_counter()
    picture = Image.open(io.BytesIO(base64.b64decode(job["picture"])))
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": job["question"]}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[[picture]], do_image_splitting=job["detail"] != "low", return_tensors="pt")
    model.generate(**inputs.to(fastest), do_sample=False, max_new_tokens=1)
    print(time.perf_counter() - started, flush=True)
