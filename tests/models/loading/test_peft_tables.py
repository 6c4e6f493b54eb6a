"""Adapters on the embedding and the head, as the real PEFT saves them and loads them again."""

import copy

import numpy as np
import pytest
import torch
import transformers
import vision_models
from pooling_models import NO, YES, embedder, pool, pooling_record, reranker
from tiny import OTHERS, engine_for, generate, prompt, record

from batonserve import BatonError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

EMBED, HEAD = "embed_tokens", "lm_head"
PROMPT = prompt(24)
UNTIED, TIED = ("Qwen3", {}), ("Qwen3", {"tie_word_embeddings": True})
FACTORS = {"target_modules": [EMBED, HEAD, "v_proj"]}
SAVED = {"modules_to_save": [EMBED, HEAD]}
TOKENS = {"trainable_token_indices": PROMPT[-9:]}
AS_ONE = {"ensure_weight_tying": True}
COPIES = {"save_embedding_layers": True}
OTHER_BASE = {"other_base": True}
PATTERNS = {"rank_pattern": {EMBED: 20, HEAD: 3}, "alpha_pattern": {HEAD: 11}, "use_rslora": True}

# The model, the options, and how many tables the adapter cannot share with the base.
CASES = {
    "embedding": (UNTIED, {"target_modules": [EMBED]}, 0),
    "head": (UNTIED, {"target_modules": [HEAD]}, 0),
    "patterns": (UNTIED, FACTORS | PATTERNS, 0),
    "no-copies": (UNTIED, FACTORS | {"save_embedding_layers": False}, 0),
    "copies-alone": (UNTIED, COPIES, 0),
    "copies-differ": (UNTIED, FACTORS | OTHER_BASE, 2),
    "copies-alone-differ": (UNTIED, COPIES | OTHER_BASE, 2),
    "saved-embedding": (UNTIED, {"modules_to_save": [EMBED]}, 1),
    "saved-head": (UNTIED, {"modules_to_save": [HEAD], "target_modules": [EMBED]}, 1),
    "saved-with-copies": (UNTIED, SAVED | COPIES, 2),
    "tokens": (UNTIED, TOKENS, 1),
    "tokens-on-other-base": (UNTIED, TOKENS | COPIES | OTHER_BASE, 2),
    "tied-embedding": (TIED, {"target_modules": [EMBED]}, 0),
    "tied-head": (TIED, {"target_modules": [HEAD]}, 0),
    "tied-as-one": (TIED, {"target_modules": [HEAD]} | AS_ONE, 0),
    "tied-embedding-differs": (TIED, {"target_modules": [EMBED]} | OTHER_BASE, 2),
    "tied-head-differs": (TIED, {"target_modules": [HEAD]} | OTHER_BASE, 2),
    "tied-saved-embedding": (TIED, {"modules_to_save": [EMBED]}, 1),
    "tied-saved-head": (TIED, {"modules_to_save": [HEAD]} | COPIES, 1),
    "tied-saved-head-differs": (TIED, {"modules_to_save": [HEAD]} | COPIES | OTHER_BASE, 2),
    "tied-saved-apart": (TIED, SAVED, 2),
    "tied-saved-as-one": (TIED, {"modules_to_save": [HEAD]} | AS_ONE | COPIES, 2),
    "tied-tokens": (TIED, TOKENS, 2),
    "tied-tokens-with-copies": (TIED, TOKENS | COPIES, 2),
    "tied-tokens-under-factors": (TIED, TOKENS | {"target_modules": [HEAD]}, 2),
    "tied-tokens-apart": (TIED, {"trainable_token_indices": {EMBED: PROMPT[-3:], HEAD: PROMPT[:9]}}, 2),
    "tied-tokens-of-head": (TIED, {"trainable_token_indices": {HEAD: PROMPT[:9]}}, 1),
    "gemma2-cap": (OTHERS["gemma2"], FACTORS, 0),
    "gemma3-scale": (OTHERS["gemma3"], FACTORS | AS_ONE, 0),
    "gemma3-saved": (OTHERS["gemma3"], SAVED, 2),
    "gemma4": (OTHERS["gemma4"], FACTORS, 0),
    "granite-scales": (OTHERS["granite"], FACTORS, 0),
    "cohere-scale": (OTHERS["cohere"], {"modules_to_save": [HEAD], "target_modules": [EMBED]}, 1),
    "falcon-names": (OTHERS["falcon"], {"target_modules": ["word_embeddings", HEAD]}, 0),
    "nemotron-names": (OTHERS["nemotron-h"], {"target_modules": ["embeddings"], "modules_to_save": [HEAD]}, 1),
}


def train(source, folder, options, kind=transformers.AutoModelForCausalLM):
    """Save an adapter whose every parameter has moved, and give what PEFT makes of it on a fresh base."""
    import peft

    def base():
        return kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")

    torch.manual_seed(0)
    options = {"target_modules": ["v_proj"]} | copy.deepcopy(options)
    copies = options.pop("save_embedding_layers", "auto")
    model = base()
    if options.pop("other_base", False):
        for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            table.data += 0.05 * torch.randn_like(table)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=copies)
    return peft.PeftModel.from_pretrained(base(), folder).requires_grad_(False)


def serve(source, folder, **settings):
    engine = engine_for(source, lora_modules={"mine": str(folder)}, max_lora_rank=20, **settings)
    return engine, engine.rank._engine_config.adapters["mine"]


def error(ours, theirs):
    return np.linalg.norm(ours - theirs.numpy()) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_peft(checkpoints, tmp_path, name):
    (family, changes), options, own_tables = CASES[name]
    source = checkpoints.get(family, **changes)
    oracle = train(source, tmp_path, options)
    request = record(PROMPT, 3)
    engine, request.adapter = serve(source, tmp_path)
    sequence = engine.prepare("0", request)
    ours = np.stack([engine.kernels.backend.download(engine.runner.model.logits[0]) for _ in engine.run([sequence])])

    tokens = torch.tensor([sequence.tokens[:-1]])
    assert error(ours, oracle(tokens).logits[0, -3:]) < 1e-4
    with oracle.disable_adapter():
        assert error(ours, oracle(tokens).logits[0, -3:]) > 0.01
    assert len(engine.input_manager.read(request.adapter).tables) == own_tables


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3-vl", "gemma3"])
@pytest.mark.parametrize(
    "options", [{"target_modules": [EMBED, HEAD]}, {"target_modules": [EMBED], "modules_to_save": [HEAD]}]
)
def test_models_that_see_have_other_names_for_the_tables(checkpoints, tmp_path, kind, options):
    source = vision_models.MODELS[kind](checkpoints.root)
    oracle = train(source, tmp_path, options, transformers.AutoModelForImageTextToText)
    request = record(range(10, 30), 1)
    engine, request.adapter = serve(source, tmp_path)
    generate(engine, [request])
    ours = engine.kernels.backend.download(engine.runner.model.logits[0])
    assert error(ours, oracle(torch.tensor([list(range(10, 30))])).logits[0, -1]) < 1e-4


@pytest.mark.parametrize("options", [{"target_modules": [EMBED]}, {"modules_to_save": [EMBED]}, TOKENS])
def test_embeddings_match_peft(checkpoints, tmp_path, options):
    source = embedder(checkpoints)
    oracle = train(source, tmp_path, options, transformers.AutoModel)
    engine, adapter = serve(source, tmp_path)
    reports = pool(engine, [pooling_record(PROMPT, adapter=each) for each in (adapter, None)])
    adapted, plain = (np.frombuffer(report.pooled, "<f4") for report in reports)
    theirs = oracle(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert error(adapted, theirs) < 1e-4 < 0.01 < error(plain, theirs)


@pytest.mark.parametrize("options", [FACTORS, SAVED, FACTORS | OTHER_BASE, {"trainable_token_indices": [YES]}])
def test_a_rerankers_score_matches_peft(checkpoints, tmp_path, options):
    source = reranker(checkpoints)
    oracle = train(source, tmp_path, options)
    engine, adapter = serve(source, tmp_path)
    reports = pool(engine, [pooling_record(PROMPT, adapter=each) for each in (adapter, None)])
    adapted, plain = (np.frombuffer(report.pooled, "<f4").item() for report in reports)
    logits = oracle(torch.tensor([PROMPT])).logits[0, -1]
    assert adapted == pytest.approx(float(logits[YES] - logits[NO]), abs=1e-4)
    assert abs(adapted - plain) > 0.01


@pytest.mark.parametrize("options", [{}, FACTORS, SAVED])
def test_an_adapter_of_a_resized_model_is_refused(checkpoints, tmp_path, options):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.get())
    model.resize_token_embeddings(520, mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["v_proj"]} | options)).save_pretrained(tmp_path)
    with pytest.raises(BatonError, match="resized to 520 tokens"):
        serve(checkpoints.get(), tmp_path)
