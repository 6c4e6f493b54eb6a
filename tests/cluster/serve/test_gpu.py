"""The whole cluster on a GPU: Triton kernels, graphs, and KV by CUDA IPC between workers that may share a card."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from served import ENVIRONMENT, Served, eventually
from tiny import SMOL, alone, engine_for, prompt, record

QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "Which of these numbers is the greatest? " + ", ".join(str(7919 * n % 1000) for n in range(120)),
]


def scored_answer(served, tokens):
    """The prompt with its greedy answer, and the logprob of each token but the first."""
    options = {"temperature": 0, "max_tokens": 64, "logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
    choice = served.complete(tokens, **options).choices[0]
    scores = zip(tokens[1:], choice.prompt_logprobs[1:], strict=True)
    logprobs = [entry[str(token)]["logprob"] for token, entry in scores] + choice.logprobs.token_logprobs
    return tokens + choice.token_ids, logprobs


def by_transformers(dtype, sequences):
    """The logprob of each token but a sequence's first, and the greatest logprob at its place."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
    with torch.no_grad():
        rows = torch.cat([model(torch.tensor([tokens])).logits[0, :-1].float() for tokens in sequences]).log_softmax(1)
    following = [token for tokens in sequences for token in tokens[1:]]
    return rows[range(len(rows)), following].numpy(), rows.max(1).values.numpy()


@pytest.mark.gpu
def test_real_weights_with_default_flags_match_transformers_within_its_own_bfloat16_error():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    first_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with Served(SMOL, environment=ENVIRONMENT | first_card) as served:
        assert "on 1 GPU, bfloat16" in served.log
        assert eventually(lambda: re.search(r"triton kernels, [1-9]\d+ graphs", served.log))
        assert [worker["role"] for worker in served.workers()] == ["decode"] and served.cluster()["exact"]
        assert "Paris" in served.chat(QUESTIONS[0], temperature=0, max_tokens=24).choices[0].message.content
        with ThreadPoolExecutor(len(prompts)) as pool:
            sequences, logprobs = zip(*pool.map(lambda tokens: scored_answer(served, tokens), prompts), strict=True)

    exact, best = by_transformers(torch.float32, sequences)
    theirs = abs(by_transformers(torch.bfloat16, sequences)[0] - exact)
    ours = abs(np.concatenate(logprobs) - exact)
    pairs = zip(prompts, sequences, strict=True)
    generated = np.concatenate([np.arange(1, len(whole)) >= len(start) for start, whole in pairs])
    for name, part in {"prompt": ~generated, "generated": generated}.items():
        for whose, errors in {"Baton": ours[part], "transformers": theirs[part]}.items():
            print(f"{len(errors)} {name} tokens, {whose}: mean error {errors.mean():.4f}, at most {errors.max():.4f}")
        # Two draws of one rounding noise: their means are close, and their extremes less so.
        assert ours[part].mean() <= 1.5 * theirs[part].mean() and ours[part].max() <= 2 * theirs[part].max()
    assert (best - exact)[generated].max() <= 2 * theirs[generated].max()  # a greedy token is the best, or nearly tied


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["--tensor-parallel-size", "--data-parallel-size"])
def test_two_nccl_ranks_with_graphs_give_the_bits_of_one(checkpoints, tmp_path, size):
    """On one card, each rank passes for a host of its own, so that NCCL takes them, and joins them by sockets."""
    environment = ENVIRONMENT | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / "nccl-%p.log")}
    if torch.cuda.device_count() < 2:
        (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n")
        environment |= {"PYTHONPATH": f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}", "NCCL_SOCKET_IFNAME": "lo"}
    records = [record(prompt(length), 16, seed) for seed, length in enumerate([1, 40, 65, 300])]
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    flags += ["--prefill", 0, size, 2, *["--enable-expert-parallel"] * (size == "--data-parallel-size")]
    with Served(checkpoints.mixture(), *flags, environment=environment) as served:
        assert eventually(lambda: re.search(r"triton kernels, [1-9]\d* graphs", served.log))
        with ThreadPoolExecutor(len(records)) as pool:
            answers = list(pool.map(lambda each: list(served.answer(each)), records))
        assert "Gloo" not in served.log and served.cluster()["exact"]
    logs = [path.read_text() for path in tmp_path.glob("nccl-*.log")]
    assert sum("nranks 2" in log and "Init COMPLETE" in log for log in logs) == 2
    lone = engine_for(checkpoints.mixture(), device="cuda", **settings)
    assert answers == [[step[:2] for step in answer] for answer in alone(lone, records)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["qwen3-8b", "gemma-3-12b"])
def test_the_split_gives_the_undivided_bits_at_full_size(shape):
    records = [record(prompt(length), 24, seed) for seed, length in enumerate([70, 129, 511, 513, 1100, 3000] * 3)]
    records.append(record(prompt(200), 24, 1, guided_regex=r"(<\d+>,)+", presence_penalty=1.0))
    flags = "--load-format", "dummy", "--max-model-len", 8192, "--num-gpu-blocks-override", 256
    flags += ("--no-enable-prefix-caching",)
    with Served(shape, *flags, "--prefill", 1) as served:
        assert "KV by cuda-ipc" in served.log
        assert eventually(lambda: len(re.findall(r"triton kernels, [1-9]\d+ graphs", served.log)) == 2)
        with ThreadPoolExecutor(len(records)) as pool:
            split = list(pool.map(lambda each: list(served.answer(each, stream=True)), records))
        eventually(served.clean)
        assert served.cluster()["exact"] and served.total("kv_bytes_received") > 10**9
        assert served.total("prefill_tokens", "decode") == 0
        assert served.chat("Hello", max_tokens=5).usage.completion_tokens == 5
    with Served(shape, *flags, "--prefill", 0) as served:
        assert split == [list(served.answer(each)) for each in records]


@pytest.mark.gpu
def test_a_worker_of_either_kind_dies_mid_transfer_at_full_size():
    """At this rate a prompt's KV takes 0.15 s to move, so 16 are in transfer for over two seconds."""
    records = [record(prompt(1024, seed), 64, seed) for seed in range(16)]
    flags = "--load-format", "dummy", "--max-model-len", 2048, "--num-gpu-blocks-override", 400, "--decode", 2
    with Served("qwen3-8b", *flags, "--prefill", 1, "--kv-max-rate", 1, "--no-enable-prefix-caching") as served:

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
