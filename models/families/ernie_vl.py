"""ERNIE-4.5-VL: ERNIE's mixture, with experts for images and RoPE in three dimensions. See `vision/ernie.py` too."""

from dataclasses import replace

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture
from batonserve.models.config_json import (
    Json,
    head_size,
    shared_experts,
)
from batonserve.models.families.ernie import MOE_DEFAULTS, ernie_experts
from batonserve.models.rope import read_rope


def _features(raw: Json) -> Json:
    """Baidu's config has a pair of values, for text and for images, where transformers' has one."""
    pairs = {key: value for key, value in raw.items() if key.startswith("moe_") and isinstance(value, list)}
    text = ernie_experts(raw | {key: value[0] for key, value in pairs.items()})
    if kinds := raw.get("mlp_layer_types"):
        text = replace(text, layers=tuple(index for index, kind in enumerate(kinds) if kind == "sparse"))
    inner = pairs["moe_intermediate_size"][1]
    images = replace(text, intermediate=inner, shared=shared_experts(text.shared * text.intermediate, inner))
    return {"interleaved_rope": True, "rope_axes": _rope_axes(raw), "experts": text, "image_experts": images}


def _rope_axes(raw: Json) -> tuple[int, ...]:
    """Height and width take turns over the fast pairs of a head, and time has the slow ones."""
    height, width, time = read_rope(raw).options.get("mrope_section", (22, 22, 20))
    if height != width or 2 * (height + width + time) != head_size(raw):
        raise BatonError(f"The mrope_section {[height, width, time]} does not fit a head of {head_size(raw)}.")
    return (1, 2) * int(height) + (0,) * int(time)


ERNIE_VL = Architecture(
    _features,
    defaults=MOE_DEFAULTS | {"moe_intermediate_size": [1536, 512]},
    names={"model.language_model.": "model.", ".text_moe.": ".", ".vision_moe.": ".images."},
)
