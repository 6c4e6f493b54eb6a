"""What --tool-call-parser and --reasoning-parser take."""

from typing import Literal

ToolCallParserName = Literal["auto", "hermes", "qwen", "llama3-json", "ernie-x1", "ernie-45-vl-thinking"]
ReasoningParserName = Literal["qwen3", "deepseek-r1", "ernie-x1", "ernie-45-vl", "ernie-45-vl-thinking"]
