"""Small random checkpoints saved by transformers, and engines over them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from rig import BACKEND

from batonserve.engine.builder import build_engine
from batonserve.engine.config import make_engine_config
from batonserve.kernels.tensor import convert
from batonserve.messages import Record
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.router.text.tokenizer import stand_in
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

# If two threads make the first call of one of MKL's functions, one may get a version with errors of 1e-4, and the
# oracle would be wrong: https://github.com/pytorch/pytorch/issues/188792.
for function in torch.cos, torch.sin, torch.tanh, torch.exp, torch.log, torch.sqrt, torch.erf:
    function(torch.ones(1))

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 515
DEVICES = [
    pytest.param({"device": "cpu", "dtype": "float32"}, id="cpu-float32"),
    pytest.param({"device": "cpu", "dtype": "bfloat16"}, id="cpu-bfloat16"),
    pytest.param({"device": "cuda", "dtype": "bfloat16"}, id="cuda-bfloat16", marks=pytest.mark.gpu),
]
MARKERS = {"<think>": 510, "</think>": 511, "<tool_call>": 512, "</tool_call>": 513, "<|end|>": 514}
_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think></think>\n{% endif %}"
    "{% endif %}"
)
_GAIN = re.compile(r"norm(?!.*\.attn\.)|\.ln_|router\.\w*scale")
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FACTORS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_multiplier": 0.3, "logits_scaling": 2.0}
_INNER = {"moe_intermediate_size": 44}
MIXTURES = {
    "qwen3-moe": ("Qwen3Moe", {"num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": True, **_INNER}),
    "ernie-moe": ("Ernie4_5_Moe", {"num_hidden_layers": 3, "moe_num_experts": 7, "moe_k": 2, **_INNER}),
    "granite-moe": ("GraniteMoe", {"num_local_experts": 5, "num_experts_per_tok": 2, **_FACTORS}),
}
_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 40}
_WINDOWED = {"num_hidden_layers": 3, "sliding_window": 21}
_WINDOWED |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


def _ropes(full):
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


_ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "first_k_dense_replace": 1, "head_dim": None, **_INNER}
_ROUTED |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
_LATENT = {"q_lora_rank": 40, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20}
_LATENT |= {"num_key_value_heads": 4, **_ROUTED}
_BOOSTED = {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.9}}
_SPARSE = _LATENT | {"index_n_heads": 16, "index_head_dim": 32}
_SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_SOON = {"llama_4_scaling_beta": 0.6, "original_max_position_embeddings": 16, "factor": 128.0}
_GROWING = {"rope_parameters": _BOOSTED["rope_parameters"] | _SOON, "pad_token_id": 0}
# transformers 5.17 overlooks `rotary_dim`, which is how the published config says this.
_QUARTER_TURNED = {"rotary_dim": 16, "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.25}}
_FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {"num_hidden_layers": 3, "sliding_window": 21, "head_dim": 32, "global_head_dim": 64}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, **_INNER}
_GEMMA4_EXPERTS |= {"num_key_value_heads": 4}  # so that the full layers' one head is cached twice
_DBRX = {"attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 1e4}, "hidden_size": 64, "head_dim": None}
_DBRX |= {"ffn_config": {"ffn_hidden_size": 44, "moe_num_experts": 4, "moe_top_k": 2}, "d_model": 64}
_FALCON = {"hidden_size": 64, "head_dim": None, "num_key_value_heads": None}
_DELTA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
_DELTA_EXPERTS = _DELTA | {"num_experts": 6, "num_experts_per_tok": 5, "shared_expert_intermediate_size": 44, **_INNER}
_NEMOTRON = {"num_hidden_layers": None, "mamba_num_heads": 8, "mamba_head_dim": 48, "n_groups": 4, "ssm_state_size": 16}
_NEMOTRON |= {"chunk_size": 16}
_NEMOTRON_EXPERTS = _NEMOTRON | {"hybrid_override_pattern": "ME*EM", "moe_shared_expert_intermediate_size": 72}
_NEMOTRON_EXPERTS |= {"n_routed_experts": 6, "routed_scaling_factor": 2.5, **_INNER}
_GRANITE4 = {"num_hidden_layers": 3, "layer_types": _DELTA["layer_types"], "shared_intermediate_size": 72, **_FACTORS}
_GRANITE4 |= {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 16}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": np.linspace(1, 2, 9).tolist(), "long_factor": np.linspace(1.5, 30, 9).tolist()}

# A row here is tested against transformers on both kernel sets, and for exactness through the cache, the split, a
# resume, speculation and two ranks. A size of None is left out of the config.
OTHERS = {
    "mistral": ("Mistral", {"sliding_window": 21}),
    "mixtral": ("Mixtral", _FOUR_EXPERTS),
    "gemma2": ("Gemma2", {"sliding_window": 21, **_CAPS}),
    "qwen2-moe": ("Qwen2Moe", {"num_experts": 6, "shared_expert_intermediate_size": 88, **_INNER}),
    "cohere": ("Cohere", {"logit_scale": 0.4}),
    "gemma3": ("Gemma3Text", {"query_pre_attn_scalar": 200, **_WINDOWED, **_ropes(_LINEAR)}),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", _WINDOWED | _ropes(_YARN)),
    "granite": ("Granite", _FACTORS),
    "command-r-plus": ("Cohere", {"logit_scale": 0.4, "use_qk_norm": True}),
    "gpt-oss": ("GptOss", {"sliding_window": 21, "swiglu_limit": 1.5, "rope_parameters": _YARN, **_FOUR_EXPERTS}),
    "deepseek-v2": ("DeepseekV2", _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", _LATENT | _BOOSTED | {"attention_bias": True}),
    "deepseek-v3.2": ("DeepseekV32", _SPARSE | _BOOSTED | {"index_topk": 18}),
    "glm5": ("GlmMoeDsa", _SPARSE | _SHARING | {"index_topk": 8}),
    "glm4-moe": ("Glm4Moe", _ROUTED | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True}),
    "glm4-moe-lite": ("Glm4MoeLite", _LATENT | {"rope_interleave": False}),
    "mistral4": ("Mistral4", _LATENT | _GROWING | {"qk_nope_head_dim": 16}),
    "minimax-m2": ("MiniMaxM2", _QUARTER_TURNED | _FOUR_EXPERTS),
    "ministral3": ("Ministral3", _GROWING),
    "phi3": (
        "Phi3",
        {"head_dim": None, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1024, "pad_token_id": 0},
    ),
    "gemma4": ("Gemma4Text", _GEMMA4),
    "gemma4-moe": (
        "Gemma4Text",
        _GEMMA4 | _GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "falcon": ("Falcon", _FALCON),
    "falcon-40b": ("Falcon", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}),
    "dbrx": ("Dbrx", _DBRX),
    "qwen3.5": ("Qwen3_5Text", _DELTA),
    "qwen3.5-moe": ("Qwen3_5MoeText", _DELTA_EXPERTS | {"intermediate_size": None, "attention_bias": True}),
    "qwen3-next": ("Qwen3Next", _DELTA_EXPERTS | {"mlp_only_layers": [1], "linear_num_value_heads": 4}),
    "nemotron-h": ("NemotronH", _NEMOTRON | {"hybrid_override_pattern": "M*--M-", "use_bias": True, "mlp_bias": True}),
    "nemotron3": ("NemotronH", _NEMOTRON_EXPERTS),
    "nemotron3-latent": ("NemotronH", _NEMOTRON_EXPERTS | {"moe_latent_size": 40, "n_group": 2}),
    "granite4": ("GraniteMoeHybrid", _GRANITE4 | {"num_local_experts": 0, "mamba_conv_bias": False}),
    "granite4-moe": (
        "GraniteMoeHybrid",
        _GRANITE4 | {"num_local_experts": 5, "num_experts_per_tok": 4, "intermediate_size": 44},
    ),
}
QUICK = ("gemma3", "olmo3", "gpt-oss", "deepseek-v3", "gemma4-moe", "phi3", "qwen3.5")
"""Between them they have every kind of cache, so the costlier tests leave the other rows to the slow tier."""


def families(quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in OTHERS]


class Checkpoints:
    def __init__(self, root):
        self.root, self._folders = root, {}

    def get(self, family="Qwen3", **changes):
        key = json.dumps([family, changes])
        if key not in self._folders:
            self._folders[key] = self._save(self.root / str(len(self._folders)), family, changes)
        return self._folders[key]

    def mixture(self, name="ernie-moe", **changes):
        family, own = (MIXTURES | OTHERS)[name]
        return self.get(family, **own | changes)

    def chatty(self):
        """With the marker tokens, chat template and generation defaults of a model that reasons and calls tools."""
        folder = self.root / "chatty"
        if not folder.exists():
            shutil.copytree(self.get(), folder)
            tokenizer = stand_in(VOCABULARY - len(MARKERS))
            tokenizer.add_tokens(list(MARKERS)[:-1])
            tokenizer.add_special_tokens({"eos_token": "<|end|>"})
            tokenizer.chat_template = _TEMPLATE
            tokenizer.save_pretrained(folder)
            config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": MARKERS["<|end|>"]}
            (folder / "config.json").write_text(json.dumps(config))
            (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 300}))
        return folder

    def _save(self, folder, family, changes):
        """Weights are large enough for attention to be sharp, so that a wrong rotation changes the logits."""
        torch.manual_seed(changes.pop("seed", 0))
        given = _SIZES | json.loads(json.dumps(changes))
        given = {key: value for key, value in given.items() if value is not None or key not in _SIZES}
        config = getattr(transformers, f"{family}Config")(**given)
        model = model_class(config)(config)
        for name, weight in model.named_parameters():
            deviation = 1.2 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
            weight.data.normal_(1.0 if _GAIN.search(name) else 0.0, deviation)
            if family.startswith(("Qwen3_5", "Qwen3Next")) and re.search(r"(?<!attn\.)norm\.", name):
                weight.data -= 1  # as these gains are stored
            if name.endswith("A_log"):  # some heads forget at once, and some keep a wrong state for hundreds of tokens
                weight.data.normal_(-3.0, 2.0)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer.normal_(name.endswith("scalar"), 0.2)
        model.save_pretrained(folder, max_shard_size="600KB")
        stand_in(VOCABULARY).save_pretrained(folder)
        return folder


def model_class(config):
    """transformers' table lacks Mistral 4, which is published only with its tower."""
    if config.model_type == "mistral4":
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def trainer_model(folder):
    """As transformers has it in memory, which for some families is not as it is saved."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = model_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":  # transformers 5.17 has 7 there, whatever the config says
            module.limit = getattr(config, "swiglu_limit", module.limit)
    return model


def rewritten(source, folder, arrays=None, **config):
    """A copy of a checkpoint with other `arrays`, or other keys in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    write_safetensors(folder / "model.safetensors", open_checkpoint(source) if arrays is None else arrays)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def error_against_transformers(folder, engine, length, steps=3, median=False):
    """The relative error of the logits of a chunked prefill, and of the decoding steps after it, or its `median`."""
    sequence, ours = engine.prepare("0", record(prompt(length), steps)), []
    for _ in engine.run([sequence]):
        ours.append(convert(engine.kernels.backend.download(engine.runner.model.logits[0]), "float32"))
    oracle = trainer_model(folder)
    with torch.no_grad():
        theirs = oracle(torch.tensor([sequence.tokens[:-1]])).logits[0, -steps:].numpy()
    axis = 1 if median else None
    return np.median(np.linalg.norm(np.stack(ours) - theirs, axis=axis) / np.linalg.norm(theirs, axis=axis))


def config_for(folder, **settings):
    defaults = {"device": "cpu", "max_num_seqs": 16, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 256}
    return make_engine_config(
        make_settings(model=str(folder), cpu_threads=1, **{"backend": BACKEND} | defaults | settings)
    )


def engine_for(folder, pipelined=None, **settings):
    return build_engine(config_for(folder, **settings), pipelined=pipelined)


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCABULARY, size=length).tolist()


def record(tokens, max_tokens=12, seed=0, **options):
    """Even seeds are greedy, and odd ones use every filter."""
    sampling = {"temperature": 0.9, "top_k": 200, "top_p": 0.9, "min_p": 0.001} if seed % 2 else {"temperature": 0}
    params = SamplingParams(seed=seed, max_tokens=max_tokens, logprobs=3, **sampling | options)
    return Record(list(tokens), len(tokens), params)


def essence(output):
    pieces = output.prompt_report.prompt if output.prompt_report else []
    scores = [piece.logprobs for piece in pieces if piece.logprobs]
    routes = output.routes and b"".join(piece.routes for piece in pieces) + output.routes
    return output.token, output.logprob, output.top, output.finish, output.rank, scores, routes


def generate(engine, records):
    answers = [[] for _ in records]
    for output in engine.run([engine.prepare(str(index), r) for index, r in enumerate(records)]):
        answers[int(output.attempt)].append(essence(output))
    assert engine.cache.pool.held == 0
    return answers


def alone(engine, records):
    """What exactness is measured against: each request by itself, with a cold cache."""
    answers = []
    for each in records:
        engine.cache.forget()
        answers += generate(engine, [each])
    return answers
