"""Grammars for structured outputs and tool calls, and the sandboxes that try them."""
