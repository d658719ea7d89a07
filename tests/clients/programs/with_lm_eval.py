"""Scores a small task in three ways with lm-evaluation-harness, and prints scores and raw responses.

Arguments: the task's file, the harness's name for a back end, its arguments. The task's answers are model-labelled.
"""

import json
import sys

import lm_eval
from lm_eval.tasks import TaskManager

path, backend, arguments = sys.argv[1:]
data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": path}}, "test_split": "test"}
right = "{{choices[answer]}}"
tasks = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "predict": {"output_type": "loglikelihood", "doc_to_target": " " + right},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " " + right,
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
    },
}
report = lm_eval.simple_evaluate(
    model=backend,
    model_args=arguments,
    tasks=[data | {"task": name, "doc_to_text": "text"} | task for name, task in tasks.items()],
    task_manager=TaskManager(include_defaults=False),
    batch_size=4,
    device="cpu",
    bootstrap_iters=0,
)
scores = {
    f"{name} {metric.removesuffix(',none')}": value
    for name in tasks
    for metric, value in report["results"][name].items()
    if metric.endswith(",none") and "stderr" not in metric
}
responses = {name: [one for row in report["samples"][name] for one in row["filtered_resps"]] for name in tasks}
print(json.dumps({"scores": scores, "responses": responses}))
