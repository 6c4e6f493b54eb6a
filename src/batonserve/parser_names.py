"""What --tool-call-parser and --reasoning-parser take: vLLM's names and FastDeploy's, with - for _."""

from typing import Literal

ToolCallParserName = Literal[
    "auto", "deepseek-v3", "deepseek-v31", "ernie45", "ernie-x1", "ernie-45-vl-thinking", "functiongemma", "gemma4",
    "glm45", "glm47", "granite", "granite4", "hermes", "kimi-k2", "lfm2", "llama3-json", "llama4-json",
    "llama4-pythonic", "mimo", "minimax-m2", "mistral", "olmo3", "openai", "poolside-v1", "pythonic", "qwen",
    "qwen3-coder", "qwen3-xml",
]  # fmt: skip
ReasoningParserName = Literal[
    "auto", "none", "deepseek-r1", "deepseek-v3", "ernie45", "ernie-x1", "ernie-45-vl", "ernie-45-vl-thinking",
    "gemma4", "glm45", "glm47", "granite", "holo2", "kimi", "kimi-k2", "mimo", "minimax-m2", "mistral", "nemotron-v3",
    "olmo3", "openai-gptoss", "poolside-v1", "qwen3", "step3",
]  # fmt: skip
