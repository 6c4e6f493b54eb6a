import pytest
from rich.console import Console
from tiny import DEVICES, config_for

from batonserve.bench.engine import rollout


@pytest.mark.parametrize("device", DEVICES[::2])
@pytest.mark.parametrize("with_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_step_is_timed_and_the_bits_stay(checkpoints, device, with_cluster):
    engine_config = config_for(
        checkpoints.get(), backend="torch", load_format="dummy", enable_sleep_mode=True, **device
    )
    report = rollout.run(engine_config, 1, with_cluster)
    assert report["same_bits"] and len(report["results"]) == 5 + 5 * with_cluster
    Console(quiet=True).print(rollout.table(report))
