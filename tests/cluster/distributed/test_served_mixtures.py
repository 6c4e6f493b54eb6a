"""Mixture-of-experts models behind `baton serve`, on parallel groups of Ray actors."""

import base64
import io
import os
import signal

import numpy as np
import psutil
import pytest
from served import Served, baton, eventually
from tiny import alone, engine_for, prompt, record, trainer_model

from batonserve import TrainerClient

pytestmark = pytest.mark.slow
ADMIN = "the key of the admin"


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))


def test_a_parallel_group_is_replaced_whole_and_comes_back_with_the_new_weights(checkpoints):
    request, new = record(prompt(70), 1500, 1, return_routed_experts=True), checkpoints.mixture(seed=1)
    (expected,) = alone(engine_for(new, enable_return_routed_experts=True), [request])
    flags = "--device", "cpu", "--cpu-threads", 1, "--num-gpu-blocks-override", 200, "--worker-timeout-seconds", 30
    parallel_flags = "--tensor-parallel-size", 2, "--prefill-tensor-parallel-size", 1, "--enable-expert-parallel"
    flags += ("--enable-sleep-mode", "--admin-key", ADMIN)
    with Served(checkpoints.mixture(), *flags, *parallel_flags, "--enable-return-routed-experts") as served:
        before, as_admin = served.complete("a").system_fingerprint, ("--url", served.url, "--admin-key", ADMIN)
        assert "Every worker has the weights" in baton("weights", new, *as_admin).stdout
        options = {
            "seed": 1,
            "max_tokens": 1500,
            "ignore_eos": True,
            "return_routed_experts": True,
            "return_token_ids": True,
        }
        options |= {name: getattr(request.params, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        stream = served.complete(request.tokens, True, **options)
        chunks, (rank_group,) = [next(stream)], served.workers("decode")
        (rank,) = (process for process in served.processes() if process.name().startswith("ray::LaterRank"))
        os.kill(rank.pid, signal.SIGKILL)
        chunks += stream
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == [step[0] for step in expected]
        experts = np.concatenate([experts_of(chunk.choices[0]) for chunk in chunks])
        assert experts.shape == (70 + 1499, 2, 2) and experts.tobytes() == b"".join(step[-1] for step in expected)
        assert chunks[0].system_fingerprint != before and served.total("generated_tokens", "prefill")

        def same_by_the_new_ranks():
            choice = served.complete(request.tokens, **options | {"max_tokens": 9}).choices[0]
            assert choice.token_ids == [step[0] for step in expected[:9]]
            return any(w["id"] != rank_group["id"] and w["kv_bytes_received"] for w in served.workers("decode"))

        eventually(same_by_the_new_ranks)
        assert not psutil.pid_exists(rank_group["pid"]) and served.cluster()["exact"]

        assert "is asleep" in baton("sleep", "--level", 2, *as_admin).stdout
        trainer = TrainerClient(served.url, ADMIN)
        trainer.update_weights(trainer_model(checkpoints.mixture()).state_dict())
        trainer.wake_up()
        assert served.complete("a").system_fingerprint == before
