import pytest

from batonserve import BatonError
from batonserve.bench.traces import Arrival, read_trace

MOONCAKE = '{"timestamp": 500, "input_length": 30, "output_length": 4, "hash_ids": [3]}\n'


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace(",", ";").replace("-", "/"),
        lambda text: text.replace(",", "\t").replace(" ", "T").lower(),
        lambda text: "\ufeffMy trace\n\n" + text.replace("\n", "\r\n,,\r\n"),
        lambda _: (
            '"Generated Tokens", context_tokens, timestamp\n"4", 30.0, 2024-01-01 10:00Z\n12,7,2024-01-01 11:00:01+01'
        ),
    ],
)
def test_a_trace_as_people_save_it(trace, change):
    assert read_trace(trace(change), 512, timed=True) == [Arrival(30, 4, 0.0), Arrival(7, 12, 1.0)]


def test_mooncakes_lines(trace):
    path = trace(lambda _: "a title\n" + MOONCAKE + "\n" + MOONCAKE.replace("500", "750") + "not reached")
    assert read_trace(path, 2, timed=True) == [Arrival(30, 4, 0.0, (3,)), Arrival(30, 4, 0.25, (3,))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: "a,b\n1,2", "no header"),
        (lambda text: text + "x,5", "line 4"),
        (lambda text: text.split("\n")[0], "no requests"),
        (lambda text: text.replace("2024-01-01", "01/02/2024"), "line 2: TIMESTAMP"),
        (lambda _: MOONCAKE + MOONCAKE.replace("30", "-1"), "line 2.*input_length"),
    ],
)
def test_a_broken_trace(trace, change, message):
    with pytest.raises(BatonError, match=message):
        read_trace(trace(change), None, timed=True)
