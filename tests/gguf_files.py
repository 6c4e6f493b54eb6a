"""Writes a transformers checkpoint as GGUF files, by the conventions of llama.cpp's converter."""

import json
import re
import zlib

import gguf
import numpy as np
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"cohere": "command-r", "ernie4_5_moe": "ernie4_5-moe"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale logits_scaling",
    "expert_count": "num_experts num_local_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok moe_k",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "interleave_moe_layer_step": "moe_layer_interval",
    "leading_dense_block_count": "moe_layer_start_index",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
_HALVES |= {"Q6_K": (208,), "TQ2_0": (64,)}
"""Where a block's float16 numbers are, if not one at its start."""


def random_blocks(kind, shape, seed=0):
    """The library cannot round to most types, so these are random bytes, scaled to a usual size of weight."""
    size, length = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(np.prod(shape) // size, length), dtype=np.uint8)
    numbers = random.uniform(0.5, 1, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    for _ in range(2):
        for at in _HALVES.get(kind, (0,)):
            blocks[:, at : at + 2] = numbers.astype(np.float16).view(np.uint8)
        numbers *= shape[-1] ** -0.5 / gguf.dequantize(blocks[:32], Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)


def tokenizer_keys(folder, size, pre="gpt-2"):
    """Of a byte-level tokenizer.json."""
    document, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    pieces = {token: (piece, 1) for piece, token in document["model"]["vocab"].items()}
    pieces |= {added["id"]: (added["content"], 3 if added["special"] else 4) for added in document["added_tokens"]}
    tokens, types = zip(*(pieces.get(token, (f"[PAD{token}]", 5)) for token in range(size)), strict=True)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in document["model"]["merges"]]
    if not merges:  # the library writes no empty list
        tokens, merges = (*tokens[:256], "ab", *tokens[257:]), ["a b"]
    keys = {"model": "gpt2", "pre": pre, "tokens": list(tokens), "token_type": list(types), "merges": merges}
    config = json.loads((folder / "config.json").read_text())
    keys |= {name: config[name] for name in ("bos_token_id", "eos_token_id")}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": settings.get("chat_template")}


def convert(folder, pre="gpt-2"):
    """The keys, and the tensors in float32."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("rope_parameters", {})
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {f"{name}.{key}": config[x] for key, theirs in _KEYS.items() for x in theirs.split() if config.get(x)}
    keys[f"{name}.rope.freq_base"] = float(config["rope_theta"])
    tensors = _tensors(folder, name, config)
    if config.get("rope_type") == "llama3":
        import transformers

        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(folder), "cpu")
        plain = config["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled.numpy()).astype(np.float32)
        keys = {key: value for key, value in keys.items() if ".rope.scaling." not in key}
    elif config.get("factor"):
        keys[f"{name}.rope.scaling.type"] = config["rope_type"]
    return {"general.architecture": name} | keys | tokenizer_keys(folder, config["vocab_size"], pre), tensors


def _tensors(folder, architecture, config):
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors, stacks = gguf.get_tensor_name_map(known[architecture], config["num_hidden_layers"]), {}, {}
    stored = {n: x.float().numpy() for file in folder.glob("*.safetensors") for n, x in load_file(file).items()}
    for name, array in stored.items():
        if architecture in ("llama", "granitemoe") and (found := re.search(r"\.([qk])_proj", name)):
            heads = config["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
            array = array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if architecture == "gemma2" and name.endswith("norm.weight"):
            array = array + 1
        if name.endswith(("shared_expert_gate.weight", "correction_bias")):
            name, array = name.replace("correction_bias", "correction.bias"), array.reshape(-1)
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(found[1] + found[3], {})[int(found[2])] = array
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = array
    for name, stack in stacks.items():
        tensors[names.get_name(name, (".weight",))] = np.stack([stack[index] for index in range(len(stack))])
    return dict(sorted(tensors.items()))


def quantized(tensors, kinds):
    """`kinds` has a type for each pattern of matrices' names, and the first that matches counts."""
    typed = dict(tensors)
    for name, array in tensors.items():
        kind = next((kind for pattern, kind in kinds.items() if re.search(pattern, name)), None)
        if kind and array.ndim > 1 and "gate_inp" not in name:
            try:
                typed[name] = gguf.quantize(array, Type[kind]), Type[kind]
            except NotImplementedError:
                typed[name] = random_blocks(kind, array.shape, zlib.crc32(name.encode())), Type[kind]
    return typed


def expanded(tensors):
    return {name: gguf.dequantize(*each) if isinstance(each, tuple) else each for name, each in tensors.items()}


def write(path, keys, tensors, **options):
    """Gives the files: several with `split_max_tensors`. A key whose value is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, each in tensors.items():
        array, kind = each if isinstance(each, tuple) else (each, None)
        writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
    files = writer.format_shard_names(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return files
