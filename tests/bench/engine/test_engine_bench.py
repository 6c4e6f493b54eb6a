import json
import subprocess
import sys

import numpy as np
import pytest
from served import ENVIRONMENT
from tiny import config_for

from batonserve import BatonError
from batonserve.bench.engine import throughput
from batonserve.bench.engine.beside_vllm import Vllm, describe_job
from batonserve.bench.kernels.limits import Ceilings, least_seconds
from batonserve.bench.workloads.synthetic import choose, draw_prompts
from batonserve.bench.workloads.traces import Arrival


@pytest.mark.slow
def test_it_runs_without_ray_redis_or_the_web_stack(checkpoints, trace):
    program = """
import sys
sys.modules.update(dict.fromkeys(["ray", "redis", "fastapi", "starlette", "zmq", "transformers"]))
from batonserve.cluster.cli.main import main
main()
"""
    flags = ["--shape", checkpoints.get(), "--trace", trace(), "--workload", "chat", "--workload", "3x20/1"]
    command = [sys.executable, "-c", program, "bench", "engine", "--device", "cpu", "--json", *flags]
    results = json.loads(subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True).stdout)["results"]
    counted = [(row["workload"], row["counted"], round(row["tokens_per_second"] * row["seconds"])) for row in results]
    assert counted == [("chat", "output", 16), ("3x20/1", "input", 60)]


def test_the_five_workloads(trace):
    counted = {workload.name: workload.counted_tokens for workload in choose(None, trace())}
    assert counted == {"single": 256, "batch16": 16384, "decode": 131072, "prefill": 131072, "chat": 16}
    with pytest.raises(BatonError, match="needs --trace"):
        choose(["chat"], None)


def test_one_request_is_limited_by_reading_the_weights_for_each_token():
    engine_config = config_for("qwen3-8b", load_format="dummy", dtype="bfloat16", max_model_len=2048)
    least = least_seconds(engine_config.source.config, engine_config.dimensions, [(1, 100)], Ceilings(1e12, 1e15))
    assert least == pytest.approx(100 * 2 * 7.568e9 / 1e12, rel=1e-3)


def test_a_sliding_window_limits_the_kv_that_a_step_reads():
    engine_config = config_for("gemma-3-12b", load_format="dummy", dtype="bfloat16", max_model_len=8192)
    short, long = (
        least_seconds(engine_config.source.config, engine_config.dimensions, [(n, 2)], Ceilings(1, 1e30))
        for n in (2000, 3000)
    )
    assert long - short == pytest.approx(1000 * 8 * (2 * 8 * 256 * 2))  # in the 8 full layers alone


def test_multiples_and_prompts_that_share_a_traces_prefixes():
    assert choose(["3xsingle"], None)[0].lengths == [(1024, 256)] * 3
    arrivals = [Arrival(600, 1, prefixes=(7, 1)), Arrival(700, 1, prefixes=(7, 2)), Arrival(600, 1)]
    first, second, third = draw_prompts(arrivals, 1000, np.random.default_rng(0))
    assert first[:512] == second[:512] != third[:512] and first[512:] != second[512:600] and len(second) == 700


def test_beside_transformers(checkpoints):
    engine_config = config_for(checkpoints.get())
    report = throughput.run(engine_config, choose(["2x9/3"], None), 0.9, with_transformers=True)
    assert [row["workload"] for row in report["results"]] == ["2x9/3", "2x9/3, transformers"]
    assert throughput.table(report).row_count == 2


def test_with_adapters_requests_take_them_in_turn(checkpoints, monkeypatch):
    records, prepare = [], throughput.Engine.prepare
    monkeypatch.setattr(throughput.Engine, "prepare", lambda *given: records.append(given[2]) or prepare(*given))
    throughput.run(config_for(checkpoints.get(), enable_lora=True, max_loras=3), choose(["6x9/3"], None), None, False)
    adapters = [each.adapter for each in records[-6:]]
    assert len(set(adapters)) == 3 and adapters[:3] == adapters[3:]


def test_vllm_is_given_the_same_model_limits_and_requests(tmp_path):
    engine_config = config_for("toy", load_format="dummy", quantization="wint4", max_model_len=512)
    job = json.loads(json.dumps(describe_job(engine_config, choose(["6x9/7"], None), tmp_path)))
    arguments = job["arguments"]
    assert (arguments["max_model_len"], arguments["max_num_seqs"], job["config"]["hidden_size"]) == (512, 16, 128)
    assert arguments["hf_overrides"]["quantization_config"]["bits"] == 4
    assert [(len(prompt), output) for prompt, output in job["runs"][-1]] == [(9, 7)] * 6
    assert all(len(prompt) + output <= 512 for run in job["runs"] for prompt, output in run)


@pytest.mark.parametrize(
    ("peer", "settings", "message"),
    [
        (Vllm(), {"enable_lora": True}, "the same as --enable-lora"),
        (Vllm(), {"kv_cache_dtype": "int8"}, "the same as --kv-cache-dtype int8"),
        (Vllm("no-such-python"), {}, "is not a program"),
        (Vllm("false"), {}, "has no vLLM"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused_before_any_work(peer, settings, message):
    with pytest.raises(BatonError, match=message):
        throughput.run(config_for("toy", load_format="dummy", **settings), choose(["1x2/3"], None), None, False, [peer])
