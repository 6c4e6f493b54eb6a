import pytest
from rich.console import Console
from rig import BACKEND
from tiny import DEVICES

from batonserve import BatonError
from batonserve.bench.engine import tiers


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_each_tier_has_the_whole_prefix_and_the_bits_of_computing(checkpoints, tmp_path, device, family):
    given = {"model": checkpoints.mixture(family), "backend": BACKEND, "block_size": 16, "cpu_threads": 1} | device
    report = tiers.run(given | {"max_num_seqs": 4, "max_num_batched_tokens": 48}, 96, 2, tmp_path)
    assert [row["cached_tokens"] for row in report["results"]] == [0, 96, 96, 0, 96, 96]
    assert tiers.passed(report) and not list(tmp_path.iterdir())
    Console(quiet=True).print(tiers.table(report))


def test_what_it_refuses(checkpoints, tmp_path):
    with pytest.raises(BatonError, match="whole blocks of 16"):
        tiers.run({"model": checkpoints.get(), "device": "cpu"}, 17, 1, tmp_path)
    with pytest.raises(BatonError, match="cannot be used: No such file"):
        tiers.run({"model": checkpoints.get()}, 16, 1, tmp_path / "absent")
