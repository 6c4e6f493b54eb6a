import json
import subprocess
import sys

import pytest
from served import ENVIRONMENT
from tiny import plan_for

from batonserve import BatonError
from batonserve.bench.limits import Ceilings, least_seconds
from batonserve.bench.traces import read_lengths
from batonserve.bench.workloads import choose

CLEAN = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00,30,4\n2024-01-01 10:00:01,7,12\n"


@pytest.fixture
def trace(tmp_path):
    def write(text):
        (tmp_path / "trace.csv").write_text(text)
        return tmp_path / "trace.csv"

    return write


def test_it_runs_without_ray_redis_or_the_web_stack(checkpoints, trace):
    program = """
import sys
sys.modules.update(dict.fromkeys(["ray", "redis", "fastapi", "starlette", "zmq", "transformers"]))
from batonserve.cluster.cli import main
main()
"""
    flags = ["--shape", checkpoints.get(), "--trace", trace(CLEAN), "--workload", "chat", "--workload", "3x20/1"]
    command = [sys.executable, "-c", program, "bench", "engine", "--device", "cpu", "--json", *flags]
    results = json.loads(subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True).stdout)["results"]
    counted = [(row["workload"], row["counted"], round(row["tokens_per_second"] * row["seconds"])) for row in results]
    assert counted == [("chat", "output", 16), ("3x20/1", "input", 60)]


def test_the_five_workloads(trace):
    counted = {workload.name: workload.counted_tokens for workload in choose(None, trace(CLEAN))}
    assert counted == {"single": 256, "batch16": 16384, "decode": 131072, "prefill": 131072, "chat": 16}
    with pytest.raises(BatonError, match="needs --trace"):
        choose(["chat"], None)


def test_one_request_is_limited_by_reading_the_weights_for_each_token():
    plan = plan_for("qwen3-8b", load_format="dummy", dtype="bfloat16", max_model_len=2048)
    least = least_seconds(plan.source.config, plan.dimensions, [(1, 100)], Ceilings(1e12, 1e15))
    assert least == pytest.approx(100 * 2 * 7.568e9 / 1e12, rel=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").lower(),
        "\ufeffMy trace\n\n" + CLEAN.replace("\n", "\r\n,,\r\n"),
        '"Generated Tokens", "context_tokens"\n"4", 30.0\n12,7',
    ],
)
def test_a_trace_as_people_save_it(trace, text):
    assert read_lengths(trace(text), 512) == [(30, 4), (7, 12)]


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2", "no header"), (CLEAN + "x,5", "line 4"), (CLEAN.split("\n")[0], "no requests")]
)
def test_a_broken_trace(trace, text, message):
    with pytest.raises(BatonError, match=message):
        read_lengths(trace(text), 512)
