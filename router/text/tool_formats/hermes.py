"""`<tool_call>{"name": …, "arguments": …}</tool_call>`: Hermes, Qwen 2.5 and 3, Granite 4, SmolLM3 and ERNIE."""

from dataclasses import replace

from batonserve.router.text.tool_syntax.json_calls import JsonObjectCalls

HERMES = JsonObjectCalls(
    name="hermes",
    openers={"<tool_call>": "\n"},
    closer="\n</tool_call>",
    gap="\n",
    signs=("<tool_call>", "</tool_call>", "arguments"),
)
ERNIE = replace(HERMES, name="ernie45", dropped=("<response>", "</response>"))
