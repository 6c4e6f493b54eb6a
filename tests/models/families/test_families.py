"""What a family makes of its config.json, and a family from another package."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
import vision_models
from tiny import OTHERS, config_for, engine_for, error_against_transformers, generate, prompt, record, rewritten

from batonserve import BatonError, SamplingParams
from batonserve.errors import RequestError
from batonserve.models.families.table import FAMILIES
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.loading.source import find_model
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor

RECORDS = [record(prompt(40), 4)]


@pytest.fixture
def raw(checkpoints):
    return lambda name: json.loads((checkpoints.mixture(name) / "config.json").read_text())


def identity(raw):
    return config_identity(parse_config(raw, {}))


@pytest.mark.parametrize("name", OTHERS)
def test_a_config_can_be_sent_to_another_process(raw, name):
    config = parse_config(raw(name), {})
    sent = pickle.loads(pickle.dumps(config))
    assert sent == config and config_identity(sent) == config_identity(config)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma3", "sliding_window", None),
        ("gemma3", "layer_types", ["chunked_attention"] * 3),
        ("gemma3", "partial_rotary_factor", 0.5),
        ("smollm3", "no_rope_layers", [1]),
        ("smollm3", "hidden_act", "gelu"),
        ("olmo2", "clip_qkv", 8.0),
        ("olmo3", "hidden_act", "relu"),
        ("granite", "logits_scaling", 0),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(raw, name, key, value):
    with pytest.raises(BatonError, match=key):
        parse_config(raw(name) | {key: value}, {})


@pytest.mark.parametrize(
    ("name", "change", "field"),
    [
        ("gemma3", {"sliding_window": 22}, "window"),
        ("gemma3", {"query_pre_attn_scalar": 41}, "score_scale"),
        ("gemma3", {"hidden_activation": "silu"}, "activation"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "rope"),
        ("olmo2", {"rms_norm_eps": 1e-4}, "epsilon"),
        ("mixtral", {"num_experts_per_tok": 1}, "experts"),
        ("granite", {"residual_multiplier": 0.5}, "update_scale"),
    ],
)
def test_the_fingerprint_names_what_differs_in_the_layers(raw, name, change, field):
    one, other = identity(raw(name)), identity(raw(name) | change)
    assert [key for key in one if one[key] != other[key]] == [field]


def test_the_two_ropes_in_the_spelling_of_the_published_configs(raw):
    gemma = raw("gemma3")
    full, sliding = (gemma["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
    older = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2}
    older |= {"rope_theta": full["rope_theta"], "rope_local_base_freq": sliding["rope_theta"]}
    assert identity(gemma | older | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}) == identity(gemma)
    assert parse_config(gemma, {}).max_length == gemma["max_position_embeddings"]

    olmo = raw("olmo3")
    yarn = dict(olmo["rope_parameters"]["full_attention"])
    assert identity(olmo | {"rope_parameters": yarn}) == identity(olmo)
    older = {"rope_parameters": None, "rope_theta": yarn.pop("rope_theta"), "rope_scaling": yarn}
    assert identity(olmo | older) == identity(olmo)


@pytest.mark.parametrize("name", ["gemma3", "smollm3", "olmo2"])
def test_attention_biases(checkpoints, name):
    folder = checkpoints.mixture(name, attention_bias=True)
    assert error_against_transformers(folder, engine_for(folder), 40) < 1e-4


def test_the_shape_of_gemma_3_has_five_windows_to_each_full_layer():
    specs = find_model("gemma-3-12b", dummy=True).config.cache_specs
    assert [spec.history for spec in specs] == [*[1023] * 5, None] * 8


@pytest.mark.parametrize("published_names", [True, False])
def test_a_multimodal_gemma_3_serves_text_and_refuses_images(checkpoints, tmp_path, published_names):
    text = transformers.AutoModelForCausalLM.from_pretrained(source := checkpoints.mixture("gemma3"))
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=tower, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).to(torch.float32)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=published_names)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert any(name.startswith("language_model.model.") for name in open_checkpoint(tmp_path)) == published_names

    engine = engine_for(tmp_path)
    assert generate(engine, RECORDS) == generate(engine_for(source), RECORDS)
    chat = {"messages": [{"role": "user", "content": [vision_models.image_part(vision_models.picture(0, 30, 30))]}]}
    with pytest.raises(RequestError, match="takes no images"):
        Preprocessor(config_for(tmp_path)).chat(Conversation.check(chat), SamplingParams())


def test_the_family_in_the_docs_runs(checkpoints, tmp_path, monkeypatch):
    """It describes a Llama with a window in every other layer, which Ministral's class computes too."""
    page = Path(__file__).parents[3] / "docs/models.md"
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S) if "Family(" in block]
    module = {}
    exec(code, module)
    monkeypatch.setitem(FAMILIES, "AcmeForCausalLM", module["ACME"])
    source = checkpoints.get("Ministral", sliding_window=21, layer_types=["sliding_attention", "full_attention"])
    folder = rewritten(source, tmp_path / "acme", architectures=["AcmeForCausalLM"], layer_types=None)
    assert error_against_transformers(source, engine_for(folder), 60) < 1e-4
