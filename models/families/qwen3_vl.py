"""Qwen3-VL: Qwen3, dense or with experts, and RoPE in three dimensions. See `vision/qwen3.py` too."""

from dataclasses import replace

from batonserve.models.architectures import Architecture
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json, head_size
from batonserve.models.families.llama import biases
from batonserve.models.families.qwen2 import qwen_experts
from batonserve.models.loading.mapped import Arrays
from batonserve.models.rope import interleaved_axes, read_rope

_DEFAULTS: Json = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_NAMES = {"model.language_model.": "model."}
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")


def _dense(raw: Json) -> Json:
    axes = interleaved_axes(read_rope(raw), head_size(raw), (24, 20, 20))
    return biases(raw) | {"qk_norm": True, "rope_axes": axes}


def _mixture(raw: Json) -> Json:
    """The chosen experts' weights are normalised whatever the config says, as in transformers."""
    return _dense(raw) | {"experts": replace(qwen_experts(raw), floor=0.0), "unstack": _turn_stacks}


def _turn_stacks(arrays: Arrays, config: ModelConfig) -> Arrays:
    """The published stacks are [experts, in, out], as are their scales. transformers 5 may save them either way round.

    One of a layer's two stacks may have square matrices, but never both.
    """
    assert config.experts, "only the mixture has stacks"
    inner = config.experts.intermediate
    published = dict(zip(_STACKS, [(config.hidden, 2 * inner), (inner, config.hidden)], strict=True))
    stacks = {name: array for name, array in arrays.items() if name.removesuffix("_scale_inv").endswith(_STACKS)}
    turned = any(
        name.endswith(stack) and array.shape[1:] == shape != shape[::-1]
        for name, array in stacks.items()
        for stack, shape in published.items()
    )
    if not turned:
        return arrays
    return arrays | {name: array.swapaxes(1, 2) for name, array in stacks.items() if array.ndim == 3}


QWEN3_VL = Architecture(_dense, _DEFAULTS | {"head_dim": 128}, _NAMES)
QWEN3_VL_MOE = Architecture(_mixture, _DEFAULTS, _NAMES)
