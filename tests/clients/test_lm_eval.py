import json
from pathlib import Path

import pytest

from support.environments import Environment, ours
from support.mesh import SMOLLM, serve

pytestmark = pytest.mark.real

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Through the mesh, and from the harness's own transformers back end."""
    environment = Environment("lm-eval", "lm-eval[api,hf]==0.4.13", *ours("torch", "transformers", "tokenizers"))
    variables = {"HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("datasets")), "HF_DATASETS_OFFLINE": "1"}

    def evaluate(*backend):
        output = environment.run(HERE / "programs/with_lm_eval.py", HERE / "task/facts.jsonl", *backend, **variables)
        return json.loads(output.splitlines()[-1])

    with serve(SMOLLM, "--dtype float32") as api:
        served = evaluate("local-completions", f"model={SMOLLM},base_url={api.url}/v1/completions,max_retries=1")
    return served, evaluate("hf", f"pretrained={SMOLLM},dtype=float32")


def test_the_scores_are_those_of_transformers(reports):
    served, expected = (report["scores"] for report in reports)
    print(served, expected, sep="\n")
    assert served == pytest.approx(expected, rel=1e-4)
    for name in ("choose acc", "predict acc", "write exact_match"):
        assert 0 < expected[name] < 1, "a task that is all right or all wrong would show little"


@pytest.mark.parametrize("task", ["choose", "predict"])
def test_every_loglikelihood_is_that_of_transformers(reports, task):
    (sums, greedy), (expected_sums, expected_greedy) = (zip(*r["responses"][task], strict=True) for r in reports)
    assert sums == pytest.approx(expected_sums, abs=1e-3)
    assert greedy == expected_greedy


def test_every_generated_text_is_that_of_transformers(reports):
    served, expected = (report["responses"]["write"] for report in reports)
    assert served == expected
