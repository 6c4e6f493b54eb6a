"""A head that the script trains is one that the engine serves."""

import re

import pytest

from batonserve.bench.engine import acceptance, train_eagle3


@pytest.mark.slow
def test_a_trained_head_loads_and_drafts(checkpoints, tmp_path, capsys):
    folder = str(checkpoints.get("Llama", num_hidden_layers=6))
    train_eagle3.main([folder, str(tmp_path), "--seconds", "1", "--length", "40", "--vocabulary", "480"])
    acceptance.main([folder, str(tmp_path), "--max-tokens", "12"])
    counts = re.findall(r"(\d+) of (\d+) accepted", capsys.readouterr().out)
    assert len(counts) == 4 and 0 < int(counts[-1][0]) < int(counts[-1][1])
