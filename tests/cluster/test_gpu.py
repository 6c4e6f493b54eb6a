"""The whole cluster on a GPU: Triton kernels, graphs, and KV by CUDA IPC between workers that may share a card."""

import re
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
