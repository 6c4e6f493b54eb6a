import openai
import pytest
from served import baton, eventually
from tiny import alone, config_for, engine_for, prompt, record

from batonserve.bench.workloads.adapters import write_adapter


def order(served, action, **body):
    return served.http.post(f"/v1/{action}_lora_adapter", json=body, headers=served.admin_headers)


def stream(served, model, length=30):
    options = {"max_tokens": length, "temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    for chunk in served.complete(prompt(70), stream=True, model=model, **options):
        assert chunk.model == model
        yield from zip(chunk.choices[0].token_ids, chunk.choices[0].logprobs.token_logprobs, strict=True)


def test_an_adapter_is_loaded_chosen_replaced_and_unloaded_under_a_stream(featured, tmp_path):
    engine, config = engine_for(featured.model, enable_lora=True), config_for(featured.model).source.config

    def expected(adapter, length=30):
        (request := record(prompt(70), length)).adapter = adapter
        return [step[:2] for step in alone(engine, [request])[0]]

    one, other = (write_adapter(tmp_path / str(seed), config, 4, seed, 1) for seed in (1, 2))
    assert order(featured, "load", lora_name="team/one", lora_path=one.folder).json()["digest"] == one.digest
    listed = {model.id: model.parent for model in featured.client.models.list()}
    assert listed == {featured.model: None, "First": featured.model, "team/one": featured.model}
    for model, adapter in ((featured.model, None), ("First", featured.adapter), ("team/one", one)):
        assert list(stream(featured, model)) == expected(adapter)

    first = next(running := stream(featured, "team/one", 300))
    assert order(featured, "load", lora_name="team/one", lora_path=other.folder).status_code == 409
    assert order(featured, "load", lora_name="team/one", lora_path=other.folder, load_inplace=True).status_code == 200
    assert list(stream(featured, "team/one")) == expected(other)
    assert order(featured, "unload", lora_name="team/one").status_code == 200
    with pytest.raises(openai.NotFoundError):
        list(stream(featured, "team/one"))
    assert [first, *running] == expected(one, 300) and eventually(featured.clean)


def test_what_cannot_be_loaded_is_refused_with_the_cause(featured, tmp_path):
    good = {"lora_name": "new", "lora_path": featured.adapter.folder}
    for action in ("load", "unload"):
        assert (
            featured.http.post(f"/v1/{action}_lora_adapter", json=good).json()["error"]["code"] == "invalid_admin_key"
        )
    large = write_adapter(tmp_path, config_for(featured.model).source.config, 17, 0).folder
    for change, cause in [
        ({"lora_name": "default"}, "base model"),
        ({"lora_name": "a\n"}, "lora_name"),
        ({"lora_path": None}, "lora_path"),
        ({"lora_path": "/nowhere"}, "not a folder"),
        ({"lora_path": featured.model}, "adapter_config.json"),
        ({"lora_path": large}, "--max-lora-rank"),
    ]:
        refusal = order(featured, "load", **good | change)
        assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
    assert order(featured, "unload", lora_name="new").status_code == 404


@pytest.mark.slow
def test_the_command_line_unloads_and_loads_one_that_the_flags_named(featured):
    assert baton("lora", "unload", "First", "--url", featured.url).stdout == "First is unloaded.\n"
    assert featured.http.get("/v1/models/First").status_code == 404
    assert baton("lora", "load", "First", ".", "--url", featured.url, cwd=featured.adapter.folder).returncode == 0
    assert featured.client.models.retrieve("First").id == "First"
