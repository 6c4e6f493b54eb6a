"""SigLIP, the tower of SmolVLM and Gemma 3: it takes squares of one size, with a learned position for each patch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from batonserve.models.vision.pictures import places
from batonserve.models.vision.tower import Section, Tower
from batonserve.models.vision.transformer import Transformer

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels
    from batonserve.models.config_json import Json
    from batonserve.models.loading.weights import Weights


class Siglip(Transformer):
    def __init__(self, tower: Tower, kernels: Kernels, side: int, tiles: int) -> None:
        """A tile is so many tokens a `side`."""
        super().__init__(tower, kernels, side**2, tiles)
        self._side = side

    def _load_tower(self, weights: Weights, stem: str) -> None:
        tower = self._tower
        hidden = tower.hidden
        convolution = hidden, 3, tower.patch, tower.patch
        self._embedding = self._read_linear(weights, [f"{stem}.embeddings.patch_embedding"], convolution)
        across = self._side * tower.merge
        order = places(self._side, self._side, tower.merge) @ (across, 1)
        self._positions = weights.read({f"{stem}.embeddings.position_embedding.weight": (across**2, hidden)}, order)
        qkv = [f"self_attn.{part}_proj" for part in "qkv"]
        self._blocks = [
            self._read_block(weights, f"{stem}.encoder.layers.{layer}", "layer_norm", qkv, "self_attn.out_proj")
            for layer in range(tower.layers)
        ]
        self._last_norm = self._read_norm(weights, f"{stem}.post_layernorm", hidden)


def read_siglip(tower: Section, usual_hidden: int, usual_heads: int) -> Json:
    """A `Tower`'s fields that describe the blocks."""
    return {
        "layers": tower.whole("num_hidden_layers", 12),
        "hidden": tower.whole("hidden_size", usual_hidden),
        "heads": tower.whole("num_attention_heads", usual_heads),
        "intermediate": tower.whole("intermediate_size", 3072),
        "activation": tower.activation("gelu_pytorch_tanh"),
        "epsilon": tower.real("layer_norm_eps", 1e-6),
    }
