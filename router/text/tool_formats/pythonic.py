"""`[name(key="value")]`: Llama 3.2 and 4 as the whole answer, and LFM2 and Olmo 3 between tags."""

from batonserve.router.text.tool_syntax.listed_calls import PythonicCalls

PYTHONIC = PythonicCalls(
    name="pythonic",
    openers={"": "[", "<|python_start|>": "[", "<|python_tag|>": "["},
    bare="[",
    separator=", ",
    closer="]",
    dropped=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    stops=("<|eom_id|>", "<|eom|>"),
    signs=("[func_name1(",),
)
LFM2 = PythonicCalls(
    name="lfm2",
    openers={"<|tool_call_start|>": "["},
    separator=", ",
    closer="]<|tool_call_end|>",
    signs=("List of tools: ",),
)
OLMO3 = PythonicCalls(name="olmo3", openers={"<function_calls>": ""}, separator="\n", closer="</function_calls>")
