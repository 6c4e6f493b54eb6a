"""Small random heads in their published layouts, and what each must compute, in torch."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, model_class, rewritten

from batonserve.models.loading.checkpoint import open_checkpoint

HIDDEN = 96
_AS_A_LAYER = {"enorm": "{}.enorm", "hnorm": "{}.hnorm", "join": "{}.eh_proj", "norm": "{}.shared_head.norm"}
_QWEN = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "join": "mtp.fc", "norm": "mtp.norm"}
_ERNIE = {"enorm": "model.mtp_emb_norm.0", "hnorm": "model.mtp_hidden_norm.0", "join": "model.mtp_linear_proj.0"}
_NEXTN = {"num_nextn_predict_layers": 1}
# The kind of the head's layer, as an index among the model's. Then its name, the other tensors', and the config's key.
MTP = {
    "deepseek-v3": (1, "model.layers.2", _AS_A_LAYER, _NEXTN),
    "deepseek-v3.2": (1, "model.layers.2", _AS_A_LAYER, _NEXTN),
    "glm5": (2, "model.layers.3", _AS_A_LAYER, _NEXTN),
    "glm4-moe": (1, "model.layers.2", _AS_A_LAYER, _NEXTN),
    "glm4-moe-lite": (1, "model.layers.2", _AS_A_LAYER, _NEXTN),
    "qwen3.5": (1, "mtp.layers.0", _QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3.5-moe": (1, "mtp.layers.0", _QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3-next": (1, "mtp.layers.0", _QWEN, {}),
    "ernie-moe": (0, "model.mtp_block.0", _ERNIE, _NEXTN),
}


def _load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _norm(x, gain, epsilon):
    return torch.rms_norm(x, gain.shape, gain, epsilon)


class MTPModel:
    """The head's layer and last norm are taken from a second model of the family, so transformers can run them."""

    def __init__(self, checkpoints, family):
        self._index, block, names, config = MTP[family]
        changes = {"mlp_only_layers": []} if family == "qwen3-next" else {}
        self._source, self._donor = (checkpoints.mixture(family, **changes, **seed) for seed in ({}, {"seed": 1}))
        self._offset = family.startswith("qwen")
        self._shares_norm = "norm" not in names
        random = np.random.default_rng(0)
        self._own = {name: random.normal(not self._offset, 0.3, HIDDEN) for name in ("enorm", "hnorm")}
        self._own["join"] = random.normal(0, 0.1, (HIDDEN, 2 * HIDDEN))
        self._own = {name: array.astype(np.float32) for name, array in self._own.items()}
        self.folder = checkpoints.root / f"mtp-{family}"
        self.config = {"method": "mtp"}
        if self.folder.exists():
            return
        donated = {name.replace("language_model.", ""): x for name, x in open_checkpoint(self._donor).items()}
        theirs = f"model.layers.{self._index}."
        arrays = {name.replace(theirs, f"{block}."): x for name, x in donated.items() if name.startswith(theirs)}
        own = self._own | {"norm": donated["model.norm.weight"]}
        arrays |= {f"{stem.format(block)}.weight": own[name] for name, stem in names.items()}
        rewritten(self._source, self.folder, open_checkpoint(self._source) | arrays, **config)

    def reference(self):
        """Gives the model's states for some tokens, and the head's next states and logits."""
        model, body = _load(self._source), _load(self._donor).model
        body.layers = body.layers[self._index :][:1]
        for key in ("layer_types", "indexer_types"):
            if kinds := getattr(body.config, key, None):
                setattr(body.config, key, kinds[self._index :])
        if self._shares_norm:
            body.norm = model.model.norm
        own = {name: torch.tensor(array) for name, array in self._own.items()}
        epsilon = body.config.rms_norm_eps

        def head(states, following):
            embedded = _norm(model.model.embed_tokens(following), own["enorm"] + self._offset, epsilon)
            joined = torch.cat([embedded, _norm(states, own["hnorm"] + self._offset, epsilon)], 1)
            state = body(inputs_embeds=(joined @ own["join"].T)[None], use_cache=False).last_hidden_state[0, -1]
            return state, model.lm_head(state)

        return lambda tokens: model.model(tokens[None]).last_hidden_state[0], head


_SIZES = {"hidden_size": HIDDEN, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 64, "vocab_size": VOCABULARY, "num_hidden_layers": 1, "rms_norm_eps": 1e-5, "rope_theta": 5e4}
_FIVE_LAYERS = "Qwen3", {"num_hidden_layers": 5}
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# The model, the layout, and the head's keys.
EAGLE3 = {
    "specforge": (("Llama", {"num_hidden_layers": 6}), "safetensors", {}),
    "safeailab": (
        _FIVE_LAYERS,
        "bin",
        {"hidden_size": 64, "target_hidden_size": HIDDEN, "num_attention_heads": 8, "head_dim": 48},
    ),
    "speculators": (_FIVE_LAYERS, "speculators", {_LAYER_IDS: [0, 4], "norm_before_fc": True}),
    "speculators-qwen3": (_FIVE_LAYERS, "speculators", {"model_type": "qwen3", "fc_norm": True, "norm_output": True}),
    "last-states": (_FIVE_LAYERS, "safetensors", {"use_aux_hidden_state": False, "draft_vocab_size": VOCABULARY}),
    "on-gemma3": ("gemma3", "safetensors", {_LAYER_IDS: [0, 1, 2]}),
    "on-qwen3.5": ("qwen3.5", "safetensors", {_LAYER_IDS: [0, 1, 2], "num_key_value_heads": 4, "head_dim": 32}),
}


class Eagle3Model:
    def __init__(self, checkpoints, name):
        target, layout, keys = EAGLE3[name]
        self.folder = (
            checkpoints.mixture(target) if isinstance(target, str) else checkpoints.get(target[0], **target[1])
        )
        self.head = checkpoints.root / f"eagle3-{name}"
        self.config = {"method": "eagle3", "model": str(self.head)}
        self._keys = _SIZES | {"draft_vocab_size": 440, "norm_before_residual": layout == "speculators"} | keys
        self._tensors = self._draw(with_embedding=layout != "safetensors")
        if not self.head.exists():
            self._save(layout, keys)

    def _draw(self, with_embedding):
        keys = self._keys
        hidden, inner, size = keys["hidden_size"], keys["intermediate_size"], keys["head_dim"]
        queries, taps = keys["num_attention_heads"] * size, len(keys.get(_LAYER_IDS, "abc"))
        layer = {"self_attn.q_proj": (queries, 2 * hidden), "self_attn.o_proj": (hidden, queries)}
        layer |= dict.fromkeys(
            ["self_attn.k_proj", "self_attn.v_proj"], (keys["num_key_value_heads"] * size, 2 * hidden)
        )
        layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
        layer |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (hidden,))
        layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * ("model_type" in keys), (size,))
        shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
        shapes |= {"fc": (hidden, taps * HIDDEN), "norm": (hidden,), "lm_head": (keys["draft_vocab_size"], hidden)}
        if keys["draft_vocab_size"] == VOCABULARY:
            del shapes["lm_head"]
        shapes |= {"embed_tokens": (VOCABULARY, hidden)} if with_embedding else {}
        shapes |= {"input_norm": (taps * HIDDEN,)} if "norm_before_fc" in keys else {}
        shapes |= {f"fc_norm.{part}": (HIDDEN,) for part in range(taps) if "fc_norm" in keys}
        torch.manual_seed(0)
        tensors = {
            f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 if shape[1:] else 1 + 0.3 * torch.randn(shape)
            for name, shape in shapes.items()
        }
        kept = torch.randperm(VOCABULARY)[: keys["draft_vocab_size"]].sort().values
        if len(kept) < VOCABULARY:
            tensors |= {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}
        return tensors

    def _save(self, layout, keys):
        self.head.mkdir()
        tensors = self._tensors
        config = {key: value for key, value in self._keys.items() if key != "norm_before_residual"}
        if layout == "speculators":
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
            layer = {key: config.pop(key) for key in [*_SIZES, "model_type"] if key in config}
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        else:
            config["eagle_config"] = {key: config.pop(key) for key in keys if "aux" in key}
        (self.head / "config.json").write_text(json.dumps(config))
        if layout == "bin":
            torch.save(tensors, self.head / "pytorch_model.bin")
        else:
            save_file(tensors, self.head / "model.safetensors")

    def changed(self, folder, tensors=lambda tensors: tensors, **keys):
        """The speculative config of a copy with other tensors or keys."""
        folder.mkdir()
        save_file(tensors(load_file(self.head / "model.safetensors")), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((self.head / "config.json").read_text()) | keys))
        return {"method": "eagle3", "model": str(folder)}

    def reference(self):
        """As `MTPModel.reference`."""
        model, keys = _load(self.folder), self._keys
        w = {name.removesuffix(".weight").removeprefix("midlayer."): x for name, x in self._tensors.items()}
        w.setdefault("lm_head", model.lm_head.weight)
        size = keys["head_dim"]

        def norm(x, name):
            return _norm(x, w[name], 1e-5) if name in w else x

        def states(tokens):
            found = model.model(tokens[None], output_hidden_states=True)
            if not keys.get("use_aux_hidden_state", True):
                return found.last_hidden_state[0]
            layers = model.config.num_hidden_layers
            taps = enumerate(keys.get(_LAYER_IDS, (2, layers // 2, layers - 3)))
            parts = [norm(found.hidden_states[tap][0], f"fc_norm.{part}") for part, tap in taps]
            return norm(torch.cat(parts, 1), "input_norm") @ w["fc"].T

        def rotate(x):
            angles = torch.arange(x.shape[1])[:, None] * keys["rope_theta"] ** (-torch.arange(0, size, 2) / size)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], -1)

        def head(states, following):
            embedded = w.get("embed_tokens", model.model.embed_tokens.weight)[following]
            normed = norm(states, "hidden_norm")
            x = torch.cat([norm(embedded, "input_layernorm"), normed], 1)
            q, k, v = ((x @ w[f"self_attn.{n}_proj"].T).unflatten(1, (-1, size)).transpose(0, 1) for n in "qkv")
            q, k = rotate(norm(q, "self_attn.q_norm")), rotate(norm(k, "self_attn.k_norm"))
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            state = (normed if keys["norm_before_residual"] else states)[-1]
            state = state + w["self_attn.o_proj"] @ mixed[:, -1].flatten()
            x = norm(state, "post_attention_layernorm")
            state = state + w["mlp.down_proj"] @ (
                torch.nn.functional.silu(w["mlp.gate_proj"] @ x) * (w["mlp.up_proj"] @ x)
            )
            logits = torch.full((VOCABULARY,), -torch.inf)
            logits[torch.arange(len(w["lm_head"])) + w.get("d2t", 0)] = w["lm_head"] @ norm(state, "norm")
            return norm(state, "norm") if keys.get("norm_output") else state, logits

        return states, head


def headed(checkpoints, name):
    return MTPModel(checkpoints, name) if name in MTP else Eagle3Model(checkpoints, name)
