"""The families, by the name that config.json has in `architectures`. A new one is a file and a line here."""

import re
from importlib.metadata import entry_points

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture, Family
from batonserve.models.families import (
    cohere,
    ernie,
    ernie_vl,
    gemma2,
    gemma3,
    granite,
    llama,
    mistral,
    olmo2,
    olmo3,
    qwen2,
    qwen3,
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
    "Gemma2ForCausalLM": gemma2.GEMMA2,
    "Gemma3ForCausalLM": gemma3.GEMMA3,
    "Gemma3ForConditionalGeneration": gemma3.GEMMA3,
    "CohereForCausalLM": cohere.COHERE,
    "Qwen2ForCausalLM": qwen2.QWEN2,
    "Qwen2MoeForCausalLM": qwen2.QWEN2_MOE,
    "Qwen3ForCausalLM": qwen3.QWEN3,
    "Qwen3MoeForCausalLM": qwen3.QWEN3_MOE,
    "Ernie4_5ForCausalLM": ernie.ERNIE,
    "Ernie4_5_ForCausalLM": ernie.ERNIE,
    "Ernie4_5_MoeForCausalLM": ernie.ERNIE_MOE,
    "GraniteForCausalLM": granite.GRANITE,
    "GraniteMoeForCausalLM": granite.GRANITE_MOE,
    "SmolLM3ForCausalLM": smollm3.SMOLLM3,
    "Olmo2ForCausalLM": olmo2.OLMO2,
    "Olmo3ForCausalLM": olmo3.OLMO3,
    "Idefics3ForConditionalGeneration": smolvlm.SMOLVLM,
    "SmolVLMForConditionalGeneration": smolvlm.SMOLVLM,
    "Ernie4_5_VLMoeForConditionalGeneration": ernie_vl.ERNIE_VL,
    "Ernie4_5_VL_MoeForConditionalGeneration": ernie_vl.ERNIE_VL,
}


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
        known = ", ".join([*FAMILIES, *sorted(others.names)])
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
