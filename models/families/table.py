"""The families, by the name that config.json has in `architectures`. A new one is a file and a line here."""

import re
from dataclasses import replace
from importlib.metadata import entry_points

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture, Family
from batonserve.models.config_json import Json
from batonserve.models.families import (
    cohere,
    dbrx,
    deepseek,
    deepseek_v32,
    ernie,
    ernie_vl,
    falcon,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granite_hybrid,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mistral4,
    nemotron_h,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_vl,
    smollm3,
    smolvlm,
)

ENTRY_POINTS = "batonserve.architectures"
_OTHER_HEAD = re.compile(r"(Text)?(Model|ForSequenceClassification)$")
"""Such a class has the layers of its family's `ForCausalLM`."""

FAMILIES: dict[str, Architecture | Family] = {
    "LlamaForCausalLM": llama.LLAMA,
    "MistralForCausalLM": mistral.MISTRAL,
    "MixtralForCausalLM": mistral.MIXTRAL,
    "Ministral3ForCausalLM": ministral3.MINISTRAL3,
    "Mistral4ForCausalLM": mistral4.MISTRAL4,
    "Gemma2ForCausalLM": gemma2.GEMMA2,
    "Gemma3ForCausalLM": gemma3.GEMMA3,
    "Gemma4ForCausalLM": gemma4.GEMMA4,
    "GptOssForCausalLM": gpt_oss.GPT_OSS,
    "DeepseekV2ForCausalLM": deepseek.DEEPSEEK_V2,
    "DeepseekV3ForCausalLM": deepseek.DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": deepseek_v32.DEEPSEEK_V32,
    "GlmMoeDsaForCausalLM": deepseek_v32.GLM_MOE_DSA,
    "Glm4MoeForCausalLM": glm4_moe.GLM4_MOE,
    "Glm4MoeLiteForCausalLM": glm4_moe.GLM4_MOE_LITE,
    "MiniMaxM2ForCausalLM": minimax_m2.MINIMAX_M2,
    "Phi3ForCausalLM": phi3.PHI3,
    "FalconForCausalLM": falcon.FALCON,
    "DbrxForCausalLM": dbrx.DBRX,
    "CohereForCausalLM": cohere.COHERE,
    "Qwen2ForCausalLM": qwen2.QWEN2,
    "Qwen2MoeForCausalLM": qwen2.QWEN2_MOE,
    "Qwen3ForCausalLM": qwen3.QWEN3,
    "Qwen3MoeForCausalLM": qwen3.QWEN3_MOE,
    "Qwen3NextForCausalLM": qwen3_5.QWEN3_NEXT,
    "Qwen3_5ForCausalLM": qwen3_5.QWEN3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5.QWEN3_5_MOE,
    "Qwen3_5ForConditionalGeneration": qwen3_5.QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.QWEN3_5_MOE,
    "NemotronHForCausalLM": nemotron_h.NEMOTRON_H,
    "Ernie4_5ForCausalLM": ernie.ERNIE,
    "Ernie4_5_ForCausalLM": ernie.ERNIE,
    "Ernie4_5_MoeForCausalLM": ernie.ERNIE_MOE,
    "GraniteForCausalLM": granite.GRANITE,
    "GraniteMoeForCausalLM": granite.GRANITE_MOE,
    "GraniteMoeHybridForCausalLM": granite_hybrid.GRANITE_HYBRID,
    "SmolLM3ForCausalLM": smollm3.SMOLLM3,
    "Olmo2ForCausalLM": olmo2.OLMO2,
    "Olmo3ForCausalLM": olmo3.OLMO3,
    "Idefics3ForConditionalGeneration": smolvlm.SMOLVLM,
    "SmolVLMForConditionalGeneration": smolvlm.SMOLVLM,
    "Ernie4_5_VLMoeForConditionalGeneration": ernie_vl.ERNIE_VL,
    "Ernie4_5_VL_MoeForConditionalGeneration": ernie_vl.ERNIE_VL,
    "Qwen3VLForConditionalGeneration": qwen3_vl.QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl.QWEN3_VL_MOE,
}

TEXT_MODELS: dict[str, dict[str, Architecture | Family]] = {
    "Gemma3ForConditionalGeneration": {"gemma3_text": gemma3.GEMMA3},
    "Gemma4ForConditionalGeneration": {"gemma4_text": gemma4.GEMMA4},
    "KimiK25ForConditionalGeneration": {"kimi_k2": deepseek.DEEPSEEK_V3, "deepseek_v3": deepseek.DEEPSEEK_V3},
    "Kimi_K25ForConditionalGeneration": {"kimi_k2": deepseek.DEEPSEEK_V3, "deepseek_v3": deepseek.DEEPSEEK_V3},
    "Mistral3ForConditionalGeneration": {
        "mistral": mistral.MISTRAL,
        "ministral3": ministral3.MINISTRAL3,
        "mistral4": mistral4.MISTRAL4,
    },
    "LlavaForConditionalGeneration": {"llama": llama.LLAMA, "mistral": mistral.MISTRAL, "qwen2": qwen2.QWEN2},
}
"""The multimodal models that wrap a text model, by its `model_type`. The first is the default.

Only that runs, unless `vision/families.py` has the tower.
"""
_TEXT_MODEL_NAMES = {"model.language_model.": "model.", "language_model.": ""}


def find_text_family(name: str, raw: Json) -> Architecture | Family | None:
    if name not in TEXT_MODELS:
        return None
    families = TEXT_MODELS[name]
    kind = (raw.get("text_config") or {}).get("model_type") or next(iter(families))
    if kind not in families:
        raise BatonError(f"In {name}, the text model {kind!r} is not supported. Known ones: {', '.join(families)}.")
    return replace(families[kind], names=_TEXT_MODEL_NAMES | families[kind].names)


def is_headless(name: str) -> bool:
    """Like `Qwen3Model`. Another package may have registered a whole model under such a name."""
    return name.endswith("Model") and name not in entry_points(group=ENTRY_POINTS).names


def find_family(name: str) -> Architecture | Family:
    """Another package's is imported only for a model that names it."""
    generating = _OTHER_HEAD.sub("ForCausalLM", name or "")
    if generating in FAMILIES:
        return FAMILIES[generating]
    others = entry_points(group=ENTRY_POINTS)
    if name not in others.names and generating in others.names:
        name = generating
    if name not in others.names:
        known = ", ".join([*FAMILIES, *TEXT_MODELS, *sorted(others.names)])
        raise BatonError(f"The architecture {name!r} is not supported. Known ones: {known}.")
    try:
        found = others[name].load()
    except Exception as error:  # another package's import fails in any way
        raise BatonError(f"Cannot load the architecture {name} from {others[name].value}: {error}") from error
    if not isinstance(found, Architecture | Family):
        raise BatonError(
            f"{others[name].value} is registered as the architecture {name}, and is no Architecture or Family."
        )
    return found
