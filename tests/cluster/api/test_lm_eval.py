"""lm-eval scores a task through the split as it does with transformers."""

import json
import os
import subprocess
import sys

import pytest
from tiny import SMOL

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Lyon", "a small dog"]),
    ("Which planet do we live on?", ["Earth", "Mars", "Neptune"]),
    ("What do bees make?", ["honey", "steel", "milk"]),
    ("How many legs does a spider have?", ["eight", "six", "two"]),
    ("Which of these is a prime number: 4, 7 or 9?", ["7", "4", "9"]),
    ("What is the name of the longest river that flows through the Czech Republic?", ["Vltava", "Danube", "Nile"]),
]


@pytest.mark.slow
def test_local_completions_scores_as_transformers_does(two_of_each, tmp_path):
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    common |= {"test_split": "test", "doc_to_text": "Question: {{question}}\nAnswer:"}
    tasks = {
        "pick": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    def evaluate(model, arguments):
        command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"]
        command += ["--tasks", "pick,write", "--include_path", tmp_path, "--batch_size", "4", "--log_samples"]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run([*command, "--output_path", tmp_path / model], env=environment, cwd=tmp_path, check=True)
        results = json.loads(next((tmp_path / model).rglob("results*.json")).read_text())["results"]
        pick, write = (
            [
                answer
                for line in next((tmp_path / model).rglob(f"samples_{name}*")).read_text().splitlines()
                for answer in json.loads(line)["filtered_resps"]
            ]
            for name in tasks
        )
        return (results["pick"]["acc,none"], [greedy for _, greedy in pick], write), [float(score) for score, _ in pick]

    ours, our_scores = evaluate("local-completions", f"model={SMOL},base_url={two_of_each.url}/v1/completions")
    theirs, their_scores = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert ours == theirs and len(our_scores) == 18
    assert our_scores == pytest.approx(their_scores, abs=1e-3)
