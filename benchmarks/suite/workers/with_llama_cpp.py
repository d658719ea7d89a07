"""llama.cpp through its batch API. A job's prompts are read together and then continued greedily, also together.

For each job it prints the seconds that this took, or only those after the first tokens.
"""

import json
import sys
import time

import llama_cpp as llama
import numpy as np

MOST_SEQUENCES, CONTEXT = 8, 512

file, threads = sys.argv[1:]
quiet = llama.llama_log_callback(lambda *message: None)
llama.llama_log_set(quiet, None)
llama.llama_backend_init()
model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
settings = llama.llama_context_default_params()
settings.n_threads = settings.n_threads_batch = int(threads)
settings.n_seq_max, settings.n_ctx = MOST_SEQUENCES, MOST_SEQUENCES * CONTEXT
context = llama.llama_init_from_model(model, settings)
vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
batch = llama.llama_batch_init(settings.n_batch, 0, 1)


def step(chunks: list[list[int]], num_past: int) -> list[list[int]]:
    """The token that follows each sequence's chunk."""
    row, last_rows = 0, []
    for sequence, chunk in enumerate(chunks):
        for offset, token in enumerate(chunk):
            batch.token[row], batch.pos[row], batch.logits[row] = token, num_past + offset, offset == len(chunk) - 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            row += 1
        last_rows.append(row - 1)
    batch.n_tokens = row
    assert llama.llama_decode(context, batch) == 0
    logits = (np.ctypeslib.as_array(llama.llama_get_logits_ith(context, row), [vocabulary]) for row in last_rows)
    return [[int(row.argmax())] for row in logits]


for line in sys.stdin:
    job = json.loads(line)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    started = time.perf_counter()
    tokens, length = step(job["prompts"], 0), len(job["prompts"][0])
    if job["after_first"]:
        started = time.perf_counter()
    for num_past in range(length, length + job["max_tokens"] - 1):
        tokens = step(tokens, num_past)
    print(time.perf_counter() - started, flush=True)
