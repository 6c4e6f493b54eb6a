import json

import pytest

from batonserve import BatonError
from batonserve.bench.workloads.traces import Arrival, read_trace

MOONCAKE = '{"timestamp": 500, "input_length": 30, "output_length": 4, "hash_ids": [3]}\n'


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace(",", ";").replace("-", "/"),
        lambda text: text.replace(",", "\t").replace(" ", "T").lower(),
        lambda text: "\ufeffMy trace\n\n" + text.replace("\n", "\r\n,,\r\n"),
        lambda text: f"```csv\n{text}```\n",
        lambda text: text.replace("2024-01-01", "1.2.2024").replace(":00,", ":00.0000000,"),
        lambda text: text.replace("2024-01-01", "1/13/2024").replace(":00,", ":00 AM,"),
        lambda text: text.replace("2024-01-01", "1 Jan 2024"),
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
    "cell", ['"1,024"', "1 024", "1\u202f024", "1'024", "1.024e3", "1.024E+03", '"1,024.00"', "01024"]
)
def test_a_count_as_people_spell_it(trace, cell):
    assert read_trace(trace(lambda text: text.replace(",30,", f",{cell},")), 1) == [Arrival(1024, 4)]


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: "[a title]\n" + "\n".join(json.dumps(row, indent=2) for row in rows),
        lambda rows: json.dumps(rows).replace(": 1000", ": 1e3"),
    ],
)
def test_mooncakes_rows_in_an_array_or_over_several_lines(trace, write):
    rows = [{"timestamp": time, "input_length": 1000, "output_length": 4, "hash_ids": [3]} for time in (500, 750)]
    found = read_trace(trace(lambda _: write(rows)), None, timed=True)
    assert found == [Arrival(1000, 4, 0.0, (3,)), Arrival(1000, 4, 0.25, (3,))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: "a,b\n1,2", "no header"),
        (lambda text: text + "x,5", "line 4: GeneratedTokens is ''"),
        (lambda text: text.replace(",30,", ",1.024,"), "line 2: ContextTokens is '1.024', which could"),
        (
            lambda text: text.replace(",", ";").replace(";30;", ";1,000;"),
            "line 2: ContextTokens is '1,000', which could",
        ),
        (lambda text: text.replace(",30,", ",1,124,"), "line 2 has 4 cells, and the header has 3"),
        (lambda text: text.replace(",12", ",2.5"), "line 3: GeneratedTokens is '2.5'"),
        (lambda text: text.replace(",12", ",1e99"), "line 3: GeneratedTokens is '1e99'"),
        (lambda _: f"[{MOONCAKE},{MOONCAKE}", "ends within"),
        (lambda _: f"[{MOONCAKE},{MOONCAKE.replace('30', '0')}]", "line 2, request 2.*input_length"),
        (lambda _: MOONCAKE + MOONCAKE[:30], "line 2"),
        (lambda text: text.split("\n")[0], "no requests"),
        (lambda text: text.replace("2024-01-01", "01/02/2024"), "line 2: TIMESTAMP.*day or the month first"),
        (lambda _: "\n", "is empty"),
        (lambda _: MOONCAKE + MOONCAKE.replace("30", "-1"), "line 2.*input_length"),
    ],
)
def test_a_broken_trace(trace, change, message):
    with pytest.raises(BatonError, match=message):
        read_trace(trace(change), None, timed=True)
