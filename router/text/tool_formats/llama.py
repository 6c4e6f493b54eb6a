"""`{"name": …, "parameters": …}` as the whole answer: Llama 3.1 to 4."""

from batonserve.router.text.tool_syntax.json_calls import JsonObjectCalls

LLAMA_JSON = JsonObjectCalls(
    name="llama3_json",
    openers={"": "", "<|python_tag|>": "", "<|python_start|>": ""},
    bare="{",
    arguments_key="parameters",
    separator="; ",
    dropped=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    stops=("<|eom_id|>", "<|eom|>"),
    signs=("ipython", "parameters"),
)
