import json
import math

import pytest
import torch
import transformers
from tiny import config_for

from batonserve import BatonError, SamplingParams
from batonserve.bench.engine import quality, speculation
from batonserve.engine.teacher_forcing import read_windows


def test_perplexity_is_transformers_and_fewer_bits_diverge_further(checkpoints, tmp_path):
    (text := tmp_path / "text").write_text(speculation.PROMPTS["edit"])
    folder, given = checkpoints.get(), {"device": "cpu", "dtype": "float32", "cpu_threads": 1}
    report = quality.run(given | {"model": str(folder)}, text, 200, ["wint8", "wint4", "kv-int8"])
    plain, eight, four, cache = json.loads(json.dumps(report))["results"]
    tokens = torch.tensor(read_windows(text, config_for(folder), 200))
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()
    assert plain["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert 0 == plain["kl"] < eight["kl"] < four["kl"] and cache["kl"] > 0
    assert plain["layer_bytes"] > eight["layer_bytes"] > four["layer_bytes"] and plain["kv_bytes"] > cache["kv_bytes"]
    assert quality.table(report).row_count == 4


def test_a_model_that_drafts_for_itself_is_always_right(checkpoints):
    config = {"method": "draft", "model": str(checkpoints.chatty()), "adaptive": False}
    params = SamplingParams(temperature=1, max_tokens=11, seed=0, ignore_eos=True)
    report = speculation.run(config_for(checkpoints.chatty(), speculative_config=config), [], params, 2)
    assert [row["tokens"] for row in report["results"]] == [22, 22]
    assert all(0 < row["accepted"] == row["drafted"] for row in report["results"])
    assert speculation.table(report).row_count == 2


def test_acceptance_is_not_reported_for_dummy_weights(checkpoints):
    report = speculation.run(config_for(checkpoints.get(), load_format="dummy"), [], SamplingParams(), 1)
    assert not report["results"] and "Verifying 4 tokens" in speculation.table(report).caption
    with pytest.raises(BatonError, match="Give --speculative-config"):
        speculation.run(config_for(checkpoints.get()), [], SamplingParams(), 1)
