"""Checkpoints that paddleformers really saved. It lives in `.venv-paddleformers`, which `scripts/test` makes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from served import Served
from tiny import config_for, generate, record

from batonserve.engine.builder import build_engine

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".venv-paddleformers/bin/python"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "src"), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddleformers")
    subprocess.run(
        [PYTHON, Path(__file__).with_name("save_with_paddleformers.py"), folder], env=ENVIRONMENT, check=True
    )
    return folder


@pytest.mark.parametrize("backend", ["torch", "paddle"])
@pytest.mark.parametrize("save", ["default", "native", "exported", "pdparams"])
@pytest.mark.parametrize("model", ["tied", "biased"])
def test_its_own_logits(saved, model, save, backend):
    engine = build_engine(config_for(saved / model / save, backend=backend, max_model_len=128))
    theirs = np.load(saved / model / "logits.npz")
    for length in (1, 33, 70):
        generate(engine, [record(theirs["tokens"][:length].tolist(), 1)])
        np.testing.assert_allclose(engine.runner.model.logits.array[0], theirs["logits"][length - 1], atol=1e-4)


@pytest.mark.parametrize("save", ["default", "native", "exported", "pdparams"])
def test_its_experts_give_transformers_logits(saved, save):
    tokens, engine = list(range(5, 45)), build_engine(config_for(saved / "mixture" / save, max_model_len=128))
    generate(engine, [record(tokens, 1)])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(saved / "mixture/default", dtype=torch.float32)
    theirs = oracle(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    np.testing.assert_allclose(engine.runner.model.logits.array[0], theirs, atol=1e-4)


def test_a_cluster_serves_the_config_and_tokenizer_that_only_it_reads(saved):
    expected = json.loads((saved / "published/expected.json").read_text())
    flags = "--backend", "paddle", "--device", "cpu", "--max-model-len", 128, "--prefill", 0
    with Served(saved / "published", *flags, command=[PYTHON, "-m", "batonserve"], environment=ENVIRONMENT) as served:
        assert (
            served.chat(expected["text"], max_tokens=1, return_token_ids=True).choices[0].prompt_token_ids
            == expected["tokens"]
        )
        request = record(expected["tokens"], seed=1)
        whole = generate(build_engine(config_for(saved / "tied/native", max_model_len=128)), [request])[0]
        assert [token for token, _ in served.answer(request)] == [token for token, *_ in whole]
