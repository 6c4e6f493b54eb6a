"""`baton batch` without a cluster."""

import subprocess

import psutil
import pytest
from batches import Batch, chat, chats, line
from rig import BACKEND
from served import eventually

from batonserve.children import start_module

FLAGS = "--served-model-name", "m", "--device", "cpu", "--cpu-threads", 1, "--num-gpu-blocks-override", 256
FLAGS += "--max-num-seqs", 16, "--backend", BACKEND


def start(local, model, *flags):
    return start_module("batonserve", *local.words(*flags, model=model), stderr=subprocess.PIPE, text=True)


def finish(local, model, *flags):
    """In a process of its own, since it freezes the collector and hides torch."""
    process = start(local, model, *flags)
    return process.communicate()[1], process.returncode


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def local(tmp_path):
    return Batch(tmp_path, *FLAGS)


def test_it_finishes_a_clusters_batch_with_the_same_bytes(batch, local, checkpoints):
    others = [line("text", "/v1/completions", prompt="abc " * 20, logprobs=2), chat("bad", top_p=7), "{"]
    batch.write([*chats(4), *others, line("response", "/v1/responses", input="a", max_output_tokens=3)])
    from_cluster = batch.anew()
    local.output.write_bytes(from_cluster[: from_cluster.index(b"\n") + 50])
    said, status = finish(local, checkpoints.chatty())
    assert status == 0 and "1 from earlier runs, 5 answered, 2 failed" in said and "100% 8/8" in said, said
    assert local.output.read_bytes() == from_cluster


@pytest.mark.slow
def test_a_kill_leaves_no_worker_and_only_the_same_model_resumes(local, checkpoints):
    model = checkpoints.chatty()
    local.write([chat(str(number), max_tokens=64) for number in range(400)])
    assert finish(local, model)[1] == 0
    unbroken = local.output.read_bytes()
    local.output.write_bytes(b"")
    for victim in "worker", "command":
        done = local.output.read_bytes().count(b"\n")
        with start(local, model) as process:
            eventually(lambda done=done: local.output.read_bytes().count(b"\n") > done + 20, 300)
            (worker,) = psutil.Process(process.pid).children()
            (worker if victim == "worker" else process).kill()
            said = process.communicate()[1]
        assert process.returncode == -9 if victim == "command" else "A worker was killed" in said
        eventually(lambda worker=worker: is_gone(worker))
    assert "another --override-generation-config" in finish(local, model, "--override-generation-config.top_k", 299)[0]
    assert "began with the system_fingerprint" in finish(local, model, "--dtype", "bfloat16")[0]
    assert "Resuming" in finish(local, model)[0]
    assert local.output.read_bytes() == unbroken


@pytest.mark.slow
def test_any_layout_of_workers_gives_the_same_bytes(local, checkpoints):
    local.write([line(str(n), "/v1/completions", prompt=[n + 3] * 70, max_tokens=8, logprobs=0) for n in range(12)])
    layouts = [(), ("--prefill", 1, "--scaling.strict_pools", "true"), ("-tp", 2), ("-dp", 2, "-ep")]
    outputs = set()
    for flags in layouts:
        said, status = finish(local, checkpoints.mixture(), *flags, "--tokenizer", checkpoints.chatty())
        assert status == 0 and "12 answered" in said, said
        outputs.add(local.output.read_bytes())
        local.output.unlink()
    assert len(outputs) == 1
