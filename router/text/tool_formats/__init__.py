"""How model families write tool calls. Each format can read a stream, write a call and give a grammar."""

from batonserve.router.text.tool_formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from batonserve.router.text.tool_formats.gemma import FUNCTION_GEMMA, GEMMA_4
from batonserve.router.text.tool_formats.glm import GLM_45, GLM_47
from batonserve.router.text.tool_formats.granite import GRANITE
from batonserve.router.text.tool_formats.harmony import HARMONY
from batonserve.router.text.tool_formats.hermes import ERNIE, HERMES
from batonserve.router.text.tool_formats.kimi import KIMI_K2
from batonserve.router.text.tool_formats.llama import LLAMA_JSON
from batonserve.router.text.tool_formats.minimax import MINIMAX_M2
from batonserve.router.text.tool_formats.mistral import MISTRAL, MISTRAL_LIST
from batonserve.router.text.tool_formats.pythonic import LFM2, OLMO3, PYTHONIC
from batonserve.router.text.tool_formats.qwen_xml import QWEN_XML
from batonserve.router.text.tool_syntax.base import ToolFormat

RECOGNISED: tuple[ToolFormat, ...] = (
    *(HARMONY, QWEN_XML, GLM_45, GLM_47, MINIMAX_M2, GEMMA_4, FUNCTION_GEMMA, KIMI_K2, DEEPSEEK_V3, DEEPSEEK_V31),
    *(MISTRAL, MISTRAL_LIST, LFM2, OLMO3, HERMES, GRANITE, PYTHONIC, LLAMA_JSON),
)
"""In the order in which they are tried on a chat template."""

TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "deepseek-v3": (DEEPSEEK_V3,),
    "deepseek-v31": (DEEPSEEK_V31,),
    "functiongemma": (FUNCTION_GEMMA,),
    "gemma4": (GEMMA_4,),
    "glm45": (GLM_45, GLM_47),
    "granite": (GRANITE,),
    "kimi-k2": (KIMI_K2,),
    "lfm2": (LFM2,),
    "minimax-m2": (MINIMAX_M2,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "olmo3": (OLMO3,),
    "openai": (HARMONY,),
    **dict.fromkeys(("ernie45", "ernie-x1", "ernie-45-vl-thinking"), (ERNIE,)),
    **dict.fromkeys(("glm47", "poolside-v1"), (GLM_47, GLM_45)),
    **dict.fromkeys(("hermes", "qwen", "granite4"), (HERMES,)),
    **dict.fromkeys(("llama3-json", "llama4-json"), (LLAMA_JSON,)),
    **dict.fromkeys(("pythonic", "llama4-pythonic"), (PYTHONIC,)),
    **dict.fromkeys(("qwen3-coder", "qwen3-xml", "mimo"), (QWEN_XML,)),
}
"""By the names that --tool-call-parser takes. Of several spellings, the first serves unless the model shows another."""
