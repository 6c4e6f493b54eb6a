"""A real model through the pools, with the `openai` client."""

import ipaddress
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import redis
import torch
import transformers
from rig import BACKEND
from served import Served, baton, eventually
from tiny import SMOL

from batonserve import LLM, SamplingParams

QUESTIONS = ["Why is the sky blue?", "What is the capital of France?", "Name three primes.", "Say hello in Spanish."]


def conversation(question):
    return [{"role": "user", "content": f"Here is something that I have wanted to know for a long time. {question}"}]


@pytest.fixture(scope="module")
def oracle():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    answers = {}
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(conversation(question), add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers[question] = tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)
    return answers


def greedy(served, question):
    choice = served.chat(conversation(question), temperature=0, max_tokens=24, return_token_ids=True).choices[0]
    return choice.token_ids, choice.message.content


@pytest.mark.slow
def test_one_prefill_and_one_decode_from_start_to_ctrl_c(oracle):
    shared_memory = set(os.listdir("/dev/shm"))
    with Served(SMOL, "--device", "cpu", "--cpu-threads", 1) as served:
        assert served.http.get("/health").status_code == 200
        assert "Registry: a private Redis" in served.log and "loading weights" in served.log
        assert {question: greedy(served, question) for question in QUESTIONS} == oracle
        assert eventually(lambda: served.total("kv_bytes_received", "decode"))
        assert served.total("prefill_tokens", "prefill") and not served.total("generated_tokens", "prefill")

        forecast = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": forecast}}]
        asked = served.chat("Is it raining in Paris?", tools=tools, tool_choice=tools[0], temperature=0, max_tokens=60)
        assert json.loads(asked.choices[0].message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Paris")

        example = re.search("^curl .*", served.log, re.MULTILINE)[0]
        printed = subprocess.run(example, shell=True, capture_output=True, check=True).stdout
        assert json.loads(printed)["choices"][0]["message"]["content"]
        status = baton("status", "--url", served.url).stdout
        assert all(worker["id"] in status for worker in served.workers())

        for worker in served.workers():
            mapped = Path(f"/proc/{worker['pid']}/maps").read_text()
            assert [name for name in ("torch", "paddle") if f"/lib{name}" in mapped] == [BACKEND]

        processes = served.processes()
        listening = [c.laddr for p in processes for c in p.net_connections() if not c.raddr]
        assert served.port in {address.port for address in listening}
        assert all(ipaddress.ip_address(a.ip.removeprefix("::ffff:")).is_loopback for a in listening), listening
        folder = Path(re.search(r"logs in (\S+)", served.log)[1])
        key = served.admin_key_file
        assert key.exists() and served.interrupt() == 0 and not key.exists()
        assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        assert not folder.exists() and set(os.listdir("/dev/shm")) <= shared_memory
        assert "Traceback" not in served.log


@pytest.mark.slow
def test_two_of_each_behind_two_ingresses_and_the_operators_redis(oracle, two_of_each):
    served, url = two_of_each, two_of_each.redis
    assert f"Registry: the Redis at {url}" in served.log and redis.from_url(url).keys("baton:1:*")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda question: greedy(served, question), QUESTIONS * 2))
    assert answers == [oracle[question] for question in QUESTIONS * 2]
    eventually(served.clean)
    cluster = served.cluster()
    assert (cluster["exact"], cluster["registry"], len(cluster["workers"])) == (True, "redis", 4)
    assert all(worker["prefill_tokens"] for worker in served.workers("prefill"))
    assert all(worker["kv_bytes_received"] and worker["generated_tokens"] for worker in served.workers("decode"))

    with served.chat("Count to a million.", stream=True, max_tokens=4000, ignore_eos=True) as stream:
        next(stream)
    eventually(served.clean)
    assert served.total("generated_tokens") < 4000


@pytest.mark.slow
def test_offline(oracle, capfd):
    llm = LLM(SMOL, device="cpu", backend=BACKEND)
    results = llm.chat([conversation(question) for question in QUESTIONS], SamplingParams(temperature=0, max_tokens=24))
    assert [(r.outputs[0].token_ids, r.outputs[0].text) for r in results] == list(oracle.values())
    assert "4/4" in capfd.readouterr().err
