"""`<|tool_call|>[{"name": …, "arguments": …}]`: Granite 3. The small models often misspell the tag, or leave it out."""

from batonserve.router.text.tool_syntax.json_calls import JsonObjectCalls

GRANITE = JsonObjectCalls(
    name="granite",
    openers={"<|tool_call|>": "[", "<tool_call>": "[", "": "["},
    bare="[",
    separator=", ",
    closer="]",
    signs=("<|tool_call|>", "<|start_of_role|>"),
)
