"""A trainer on the card of a real cluster, whose workers audit each other."""

import json

import pytest
from served import ENVIRONMENT, Served, baton, eventually
from tiny import DEVICES, alone, engine_for, prompt, record, trainer_model

from batonserve import TrainerClient

RECORDS = [record(prompt(length), 16, seed) for seed, length in enumerate([70, 129, 300])]
ADMIN = "the trainer's key"


@pytest.mark.parametrize("device", DEVICES[2:])
def test_pushes_and_sleeps_keep_the_bits_for_the_split_audits_verify_and_batches(checkpoints, tmp_path, device):
    def bits_of(folder):
        return [[step[:2] for step in answer] for answer in alone(engine_for(folder, **settings), RECORDS)]

    def answers():
        return [list(served.answer(each)) for each in RECORDS]

    def audits():
        return served.cluster()["ingresses"][0]["audits"]

    old, new = checkpoints.get(), checkpoints.get(seed=1)
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 256} | device
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    flags += ["--prefill", 1, "--enable-sleep-mode", "--audit-share", 1]
    with Served(old, *flags, environment=ENVIRONMENT | {"BATON_ADMIN_KEY": ADMIN}) as served:
        trainer = TrainerClient(served.url, ADMIN)
        assert answers() == bits_of(old) and served.total("kv_bytes_received")
        for folder, level in ((new, 1), (old, 2)):
            expected = bits_of(folder)
            trainer.update_weights(trainer_model(folder).to(device["device"]).state_dict())
            assert answers() == expected
            trainer.sleep(level)
            trainer.wake_up()
            received = served.total("kv_bytes_received")
            assert answers() == expected and eventually(lambda then=received: served.total("kv_bytes_received") > then)
        eventually(lambda: answers() and audits()["agreed"])
        assert sum(audits().values()) == audits()["agreed"]

        request = {"prompt": prompt(200), "max_tokens": 30, "seed": 1, "logprobs": 1, "return_token_ids": True}
        reply = served.http.post("/v1/completions", json=request).json()
        files = tmp_path / "request.json", tmp_path / "reply.json"
        files[0].write_text(json.dumps(request))
        files[1].write_text(json.dumps(reply))
        assert baton("verify", *files, "--url", served.url).returncode == 0
        wrong = json.loads(json.dumps(reply))
        wrong["choices"][0]["token_ids"][5] ^= 1
        files[1].write_text(json.dumps(wrong))
        assert baton("verify", *files, "--url", served.url).returncode == 3

    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": request}))
    assert baton("batch", old, source, results, *flags[: 2 * len(settings)]).returncode == 0
    (choice,) = json.loads(results.read_text())["response"]["body"]["choices"]
    assert choice["logprobs"] == reply["choices"][0]["logprobs"]
