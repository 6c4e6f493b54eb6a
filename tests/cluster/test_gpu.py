"""The whole cluster on a GPU: Triton kernels, graphs, and KV by CUDA IPC between workers that may share a card."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import Served, eventually
from tiny import prompt, record


@pytest.mark.gpu
def test_the_split_gives_the_undivided_bits_at_full_size():
    records = [record(prompt(length), 24, seed) for seed, length in enumerate([70, 129, 511, 513, 1100, 3000] * 3)]
    records.append(record(prompt(200), 24, 1, guided_regex=r"(<\d+>,)+", presence_penalty=1.0))
    flags = "--load-format", "dummy", "--max-model-len", 8192, "--num-gpu-blocks-override", 256
    flags += ("--no-enable-prefix-caching",)
    with Served("qwen3-8b", *flags) as served:
        assert "KV by cuda-ipc" in served.log
        assert eventually(lambda: len(re.findall(r"triton kernels, [1-9]\d+ graphs", served.log)) == 2)
        with ThreadPoolExecutor(len(records)) as pool:
            split = list(pool.map(lambda each: list(served.answer(each, stream=True)), records))
        eventually(served.clean)
        assert served.cluster()["exact"] and served.total("kv_bytes_received") > 10**9
        assert served.total("prefill_tokens", "decode") == 0
        assert served.chat("Hello", max_tokens=5).usage.completion_tokens == 5
    with Served("qwen3-8b", *flags, "--prefill", 0) as served:
        assert split == [list(served.answer(each)) for each in records]


@pytest.mark.gpu
def test_a_worker_of_either_kind_dies_mid_transfer_at_full_size():
    """At this rate a prompt's KV takes 0.15 s to move, so 16 are in transfer for over two seconds."""
    records = [record(prompt(1024, seed), 64, seed) for seed in range(16)]
    flags = "--load-format", "dummy", "--max-model-len", 2048, "--num-gpu-blocks-override", 400, "--decode", 2
    with Served("qwen3-8b", *flags, "--kv-max-rate", 1, "--no-enable-prefix-caching") as served:

        def answers():
            return pool.map(lambda each: list(served.answer(each, stream=True)), records)

        def reading():
            return [w for w in served.workers("decode") if w["waiting"] and w["blocks_held"] > 18 * w["running"]]

        with ThreadPoolExecutor(len(records)) as pool:
            expected = list(answers())
            for role in ("decode", "prefill"):
                eventually(served.clean)
                streams, reader = answers(), eventually(reading)[0]
                os.kill((reader if role == "decode" else served.workers(role)[0])["pid"], signal.SIGKILL)
                assert list(streams) == expected
        assert eventually(served.clean) and "it has gone" in served.log
