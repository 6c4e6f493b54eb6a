import pytest

from batonserve.bench.workloads.patterns import bursts, draw, steps, wave, write_trace
from batonserve.bench.workloads.traces import read_dated_trace


def test_patterns_have_their_shapes():
    assert list(map(steps((5, 1), (9, 4)), (0, 5, 8, 9, 99))) == [0, 1, 1, 4, 4]
    assert list(map(wave(2, 6, 100, peak_at=50), (0, 25, 50, 100))) == pytest.approx([2, 4, 6, 2])
    stretches = [tuple(map(bursts(7, 5, 60), range(start, start + 60))) for start in range(0, 300, 60)]
    assert [sum(rates) for rates in stretches] == [35] * 5 and len(set(stretches)) > 1


def test_a_trace_follows_its_pattern_and_its_seed_and_can_be_read_back(tmp_path):
    pattern = steps((0, 2), (200, 0), (300, 20))
    arrivals = draw(pattern, 400, prompt=300, output=20)
    counts = [sum(start <= arrival.seconds < start + 100 for arrival in arrivals) for start in range(0, 400, 100)]
    assert counts == pytest.approx([200, 200, 0, 2000], rel=0.2)
    assert sum(arrival.prompt for arrival in arrivals) / len(arrivals) == pytest.approx(300, rel=0.05)
    assert arrivals == draw(pattern, 400, 300, 20) != draw(pattern, 400, 300, 20, seed=1)

    write_trace(arrivals, tmp_path / "trace.jsonl")
    begins, read = read_dated_trace(tmp_path / "trace.jsonl", None)
    assert [(each.prompt, each.output) for each in read] == [(each.prompt, each.output) for each in arrivals]
    assert [begins + each.seconds for each in read] == pytest.approx([each.seconds for each in arrivals], abs=1e-5)
