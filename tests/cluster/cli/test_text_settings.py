"""A template, a tokenizer and sampling defaults that are not the model's own, offline and in a cluster."""

import contextlib
import json
import os
import re
import shutil
import signal

import httpx
import pytest
from served import Served, baton, eventually
from tiny import VOCABULARY, config_for

from batonserve import LLM, BatonError, SamplingParams
from batonserve.router.text.sampling_defaults import max_tokens_limit, sampling_defaults
from batonserve.router.text.tokenizer import Tokenizer, stand_in
from batonserve.settings import make_settings

TEMPLATE = "{{ greeting }} {% for m in messages %}[{{ m.content }}]\n{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}]
SMALL = {"device": "cpu", "cpu_threads": 1, "max_model_len": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def mirrored(text):
    """Its tokens, with the `tokenizer` below."""
    return [VOCABULARY - 1 - byte for byte in text.encode()]


@pytest.fixture
def tokenizer(tmp_path):
    """No piece has the id that it has in the model's own tokenizer."""
    folder = tmp_path / "tokenizer"
    stand_in(VOCABULARY).save_pretrained(folder)
    document = json.loads((folder / "tokenizer.json").read_text())
    document["model"]["vocab"] = {piece: VOCABULARY - 1 - token for piece, token in document["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.jinja", TEMPLATE.encode()),
        ("{{chat}}.txt", b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode() + b"\r\n"),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}).encode()),
        ("trained.jinja", f"{{% generation %}}{TEMPLATE}{{% endgeneration %}}".encode()),
    ],
    ids=["plain", "windows", "json", "generation-tags"],
)
def test_a_templates_file_is_read_once_however_it_was_saved(checkpoints, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    engine_config = config_for(checkpoints.chatty(), chat_template=str(tmp_path / name))
    (tmp_path / name).unlink()
    assert Tokenizer.of(engine_config).render(CHAT, None, {"greeting": "Oh"}) == "Oh [Hi]\n"
    assert make_settings(**engine_config.settings.model_dump()) == engine_config.settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not hold one Jinja template"),
        (TEMPLATE.encode("utf-16"), "a UTF-8 file"),
        (b"{{ a }}\n{% endfor %}", "line 2 is not valid Jinja"),
        (b"{{ a }}" * 2**18, "more than 1048576 bytes"),
    ],
    ids=["empty", "utf-16", "syntax", "large"],
)
def test_a_bad_template_is_refused_at_the_start(tmp_path, content, message):
    (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(BatonError, match=message):
        make_settings(model="m", chat_template=tmp_path / "chat.jinja")


def test_prompts_answers_and_grammars_go_by_the_given_tokenizer_and_template(checkpoints, tokenizer):
    defaults = {"greeting": "Oh"}
    llm = LLM(
        checkpoints.get(), tokenizer=tokenizer, chat_template=TEMPLATE, default_chat_template_kwargs=defaults, **SMALL
    )
    params = SamplingParams(seed=0, guided_regex="[a-f]{6}")
    (result,) = llm.chat(CHAT, params, use_tqdm=False)
    answer = result.outputs[0]
    assert result.prompt_token_ids == mirrored("Oh [Hi]\n")
    assert re.fullmatch("[a-f]{6}", answer.text) and answer.token_ids[:6] == mirrored(answer.text)
    (result,) = llm.chat(CHAT, params, use_tqdm=False, chat_template_kwargs={"greeting": "Ah"})
    assert result.prompt_token_ids == mirrored("Ah [Hi]\n")


def test_the_grammar_sandbox_has_the_overrides_too(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Renamed"]}))
    llm = LLM(folder, hf_overrides={"architectures": config["architectures"]}, **SMALL)
    (result,) = llm.generate("a", SamplingParams(guided_choice=["yes"]), use_tqdm=False)
    assert result.outputs[0].text.startswith("yes")


def test_what_does_not_fit_the_model_is_refused(checkpoints, tmp_path):
    stand_in(VOCABULARY + 1).save_pretrained(tmp_path / "larger")
    cases = [
        ({"tokenizer": tmp_path / "larger"}, "has 516 tokens, and the model's vocabulary has only 515"),
        ({"tokenizer": tmp_path}, "has none of tokenizer.json"),
        ({"tokenizer": tmp_path / "absent"}, "is not a folder"),
        ({"tokenizer_revision": "v1"}, "A revision is for a name on the Hugging Face hub"),
        ({"generation_config": tmp_path}, "--generation-config takes auto, vllm, or a folder"),
        ({"override_generation_config": {"top_p": 2}}, "In --override-generation-config, top_p"),
        ({"default_chat_template_kwargs": {"chat_template": "x"}}, "may not set chat_template"),
    ]
    for settings, message in cases:
        with pytest.raises(BatonError, match=message):
            LLM(checkpoints.get(), **settings, **SMALL)


def test_where_sampling_defaults_come_from(checkpoints, tmp_path):
    def found(**settings):
        engine_config = config_for(checkpoints.chatty(), **settings)
        return sampling_defaults(engine_config), max_tokens_limit(engine_config), engine_config.source.config.eos_tokens

    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 9, "eos_token_id": 7}')
    changes = {"override_generation_config": {"temperature": 0, "top_k": None, "presence_penalty": 1.5}}
    changed = {"temperature": 0, "presence_penalty": 1.5}
    assert found() == ({"temperature": 0.7, "top_k": 300}, None, (514,))
    assert found(generation_config="vllm") == ({}, None, (514,))
    assert found(**changes) == found(generation_config="vllm", **changes) == (changed, None, (514,))
    assert found(generation_config=tmp_path, **changes) == (changed | {"top_p": 0.5, "max_tokens": 9}, 9, (7, 514))


def test_the_models_own_max_new_tokens_is_no_limit(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 9}')
    assert max_tokens_limit(config_for(folder)) is None
    assert max_tokens_limit(config_for(folder, override_generation_config={"max_new_tokens": 20})) == 20


@pytest.mark.slow
def test_a_cluster_keeps_to_vllms_command_line_through_restarts_and_other_weights(checkpoints, tokenizer, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    defaults = tmp_path / "defaults"
    defaults.mkdir()
    (defaults / "generation_config.json").write_text('{"temperature": 0.5, "max_new_tokens": 40}')
    messages = [{"role": "user", "content": "Long enough for the prefill pool to compute it."}]
    options = {"seed": 1, "guided_regex": "[a-f]{99}"}

    def offline(folder):
        settings = {"tokenizer": tokenizer, "chat_template": template, "rope_scaling": YARN, "dtype": "bfloat16"}
        params = SamplingParams(temperature=0.5, top_k=4, max_tokens=40, logprobs=0, **options)
        llm = LLM(folder, **settings, **SMALL)
        (answer,) = llm.chat(messages, params, use_tqdm=False, chat_template_kwargs={"greeting": "Oh"})[0].outputs
        return answer.text, [each[token].logprob for each, token in zip(answer.logprobs, answer.token_ids, strict=True)]

    def online():
        body = {"model": "second", "messages": messages, "max_tokens": 99, "logprobs": True} | options
        reply = served.http.post("/v1/chat/completions", json=body).json()
        (choice,) = reply["choices"]
        assert (reply["model"], choice["finish_reason"]) == ("first", "length")
        return choice["message"]["content"], [each["logprob"] for each in choice["logprobs"]["content"]]

    def workers():
        with contextlib.suppress(httpx.TransportError):
            reply = served.http.get("/v1/cluster")
            return {worker["pid"] for worker in reply.json()["workers"]} if reply.is_success else set()
        return set()

    old, new = checkpoints.get(), checkpoints.get(seed=1)
    old_answer, new_answer = offline(old), offline(new)
    flags = f"""
        --device cpu --cpu_threads=1 -tp 1 --dtype half --max-model-len 4k --served-model-name first second
        --trust-remote-code --enable-auto-tool-choice --enable-chunked-prefill --tokenizer {tokenizer}
        --chat-template {template} --default-chat-template-kwargs.greeting Oh --generation-config {defaults}
        --override-generation-config.top_k 4 --hf-overrides.rope_scaling {json.dumps(YARN).replace(" ", "")}
    """
    with Served(old, *flags.split()) as served:
        assert served.log.count("--trust-remote-code") == served.log.count("--dtype half is bfloat16") == 1
        assert served.log.count("Tool calls: hermes") == 1
        cards = [(card.id, card.max_model_len, card.parent) for card in served.client.models.list()]
        assert cards == [("first", 4000, None), ("second", 4000, None)]
        assert served.client.models.retrieve("second").id == "second"
        assert online() == old_answer
        eventually(lambda: served.total("kv_bytes_received"))

        template.unlink()
        shutil.rmtree(tokenizer)
        shutil.rmtree(defaults)
        assert baton("weights", new, "--url", served.url).returncode == 0
        assert online() == new_answer != old_answer

        dead = workers()
        ingress = next(each for each in served.processes() if "baton:ingress" in " ".join(each.cmdline()))
        for pid in (*dead, ingress.pid):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(workers() - dead) == 2, 300)
        assert online() == new_answer
