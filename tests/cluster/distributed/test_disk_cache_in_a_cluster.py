"""Workers with their own loops and ranks leave their prefixes to those that come after them."""

import pytest
from disks import patient  # noqa: F401
from tiny import alone, engine_for, essence, prompt, record

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient")]


def test_a_new_cluster_of_parallel_workers_reads_what_the_last_wrote(run, checkpoints, tmp_path):
    request = record(prompt(100), 20, 1)
    (expected,) = alone(engine_for(checkpoints.get()), [request])
    reports = []

    async def scenario(cluster):
        settings = {"disk_cache_dir": tmp_path / "disk", "tensor_parallel_size": 2}
        workers = [await cluster.start(role, **settings) for role in ("prefill", "decode")]
        assert list(map(essence, await cluster.answer(request))) == expected
        reports.append([worker.report() for worker in workers])

    for _ in range(2):
        run(scenario)
    assert [sum(report.disk_restored_tokens for report in each) for each in reports] == [0, 96]
    assert [sum(report.prefill_tokens for report in each) for each in reports] == [99, 3]
