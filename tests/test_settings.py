from pathlib import Path

import pytest

from batonserve import BatonError, SamplingParams
from batonserve.config_file import read_config
from batonserve.router.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    StreamOptions,
    TokenizeRequest,
)
from batonserve.settings import Settings, make_settings


@pytest.fixture
def load(tmp_path):
    def read(text):
        (tmp_path / "baton.yaml").write_text(text)
        return make_settings(**read_config(tmp_path / "baton.yaml"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "version: 1\nmodel: m\nmax_model_len: 512\ndevice: cpu\nenforce_eager: true\n",
        "\ufeff# mine\r\n---\r\nModel: 'm'\r\n\r\nmax-model-len: '512'\r\nDEVICE: CPU\r\n"
        "--enforce-eager: yes\r\nredis:\r\n",
        '{"model": "m", "max_model_len": 512, "device": "cpu", "enforce_eager": true}',
    ],
)
def test_spellings_of_one_config(load, text):
    assert load(text) == Settings(model="m", max_model_len=512, device="cpu", enforce_eager=True)


@pytest.mark.parametrize(
    "text",
    [
        'allowed-origins: http://a, https://b:1/\nearly-stop-config: \'{"enable_early_stop": true, "window_size": 9}\'',
        "allowed_origins:\n- http://A\n- https://b:1\nenable_early_stop: true\nearly_stop_config:\n  Window-Size: 9",
    ],
)
def test_spellings_of_lists_and_groups(load, text):
    settings = load(f"model: m\n{text}")
    assert (settings.allowed_origins, settings.early_stop.window_size) == (("http://a", "https://b:1"), 9)


@pytest.mark.parametrize(
    "text",
    [
        " My-A=/a b, c=/c",
        " My-A=/a b c=/c",
        "\n- My-A = /a b\n- c=/c",
        "\n  My-A: /a b\n  c: /c",
        """ '{"My-A": "/a b", "c": "/c"}'""",
    ],
)
def test_spellings_of_adapters(load, text):
    assert load(f"model: m\nlora-modules:{text}").lora_modules == {"My-A": "/a b", "c": "/c"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nlora-modules: /a", "NAME=FOLDER"),
        ("model: m\nlora-modules: a=/a, a=/b", "a name of its own"),
        ("model: m\nmax_model_length: 5", "Did you mean 'max_model_len'"),
        ("model: m\nport: many", "Setting port"),
        ("model: m\nport: 1\nPORT: 2", "line 3: port is set twice"),
        ("model: m\nport: [1]", "line 2"),
        ("model: m\nversion: 2", "version 2"),
        ("model: m\nallowed_origins: a.example", "Setting allowed_origins"),
        ("model: m\nearly_stop_config: {threshold: 2}", "Setting early_stop_config.threshold"),
        ("model: m\nearly_stop_config: soon", "Setting early_stop_config"),
        ("model = m", "setting: value"),
        ("model: 'm", "Cannot read"),
        ("", "Setting model"),
    ],
)
def test_a_bad_config_names_the_cause(load, text, message):
    with pytest.raises(BatonError, match=message):
        load(text)


def test_every_request_field_is_documented():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    bodies = ChatRequest, CompletionRequest, TokenizeRequest, DetokenizeRequest, StreamOptions
    fields = {*SamplingParams.__struct_fields__, *(name for body in bodies for name in body.model_fields)}
    assert not [name for name in fields if f"`{name}`" not in page]


def test_every_setting_is_documented():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert not [
        name for name in Settings.model_fields if name != "model" and f"`--{name.replace('_', '-')}`" not in page
    ]


@pytest.mark.parametrize(
    "text",
    [
        "scaling:\n  Decode:\n    max-replicas: 4\n    kv_pressure: 0.5\n    min_replicas:\n  gpu_budget:",
        "scaling:\n  decode.max_replicas: '4'\n  decode.kv-pressure: .5",
        """scaling: '{"decode": {"max_replicas": 4, "kv_pressure": 0.5}}'""",
    ],
)
def test_spellings_of_live_settings(load, text):
    decode = load(f"model: m\ndecode: 2\n{text}").live().decode
    assert (decode.min_replicas, decode.max_replicas, decode.kv_pressure) == (2, 4, 0.5)


def test_every_live_setting_is_documented():
    page = (Path(__file__).parents[1] / "docs/operating.md").read_text()
    assert not [key for key in Settings(model="m").live().flat() if f"{key.rpartition('.')[2]}`" not in page]
