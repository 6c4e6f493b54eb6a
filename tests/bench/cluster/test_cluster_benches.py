import pytest
from rig import BACKEND

from batonserve import BatonError
from batonserve.bench.cluster import chaos, faults, placement, transfer


def test_transfer_checks_the_bytes_that_it_times():
    report = transfer.run(["tcp"], "cpu", BACKEND, layers=2, blocks=8, kib=4)
    assert report["bytes"] == 2 * 8 * 4096 and transfer.table(report).row_count == 1
    for name, message in (("pigeon", "no transport"), ("cuda-ipc", "does not work here")):
        with pytest.raises(BatonError, match=message):
            transfer.run([name], "cpu", BACKEND, 1, 1, 1)


def test_placement_finds_every_cached_prefix(monkeypatch):
    monkeypatch.setattr(placement, "_REQUESTS", 100)
    report = placement.run(None, workers=20, prompts=2, tokens=1024)
    assert (report["found"], report["indexed_blocks"]) == (1, 20 * (4 + 2 * 8)) and placement.table(report).row_count


def test_faults_come_by_their_weights():
    possible = ["kill-head", "kill-proxy"]
    assert sorted(chaos.draw_faults(["kill-head", "kill-proxy:3"], possible, 8)) == possible[:1] * 2 + possible[1:] * 6
    for kind in ("kill-prefill", "kill-head:0", "kill-head:many"):
        with pytest.raises(BatonError, match="There is no fault"):
            chaos.draw_faults([kind], possible, 8)


def test_a_fault_waits_for_a_worker_that_is_not_listed_yet():
    workers = [{"role": "decode", "running": running} for running in (0, 3, 1)]
    assert faults.busiest(workers, "decode", even_idle=False) is workers[1]
    assert faults.busiest(workers, "prefill", even_idle=True) is None
    assert faults.busiest(workers[:1], "decode", even_idle=False) is None
    assert faults.busiest(workers[:1], "decode", even_idle=True) is workers[0]
