"""Small chat templates for the formats and rules that trl's do not have. Each has only its family's traits."""

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_ARGUMENTS = "{{ call.function.arguments | tojson }}"


def _chat(calls="", preamble="", answer="{{ m.content }}", result="{{ m.content }}", prompt=""):
    return (
        f"{preamble}{_TOOLS}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>"
        f"{{% if m.role == 'assistant' %}}{answer}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        f"{{% elif m.role == 'tool' %}}{result}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|start_of_role|>assistant<|end_of_role|>{prompt}{{% endif %}}"
    )


def _each(call, between=""):
    return f"{{% for call in m.tool_calls %}}{{{{ '' if loop.first else {between!r} }}}}{call}{{% endfor %}}"


def _arguments(argument, between=""):
    loop = "{% for key, value in call.function.arguments | dictsort %}"
    return f"{loop}{{{{ '' if loop.first else {between!r} }}}}{argument}{{% endfor %}}"


_NINE = "{% if ID | length != 9 or not ID.isalnum() %}{{ raise_exception('An id has nine characters') }}{% endif %}"
_ALTERNATION = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% endfor %}"
)
_MISTRAL_CALL = (
    _NINE.replace("ID", "call.id")
    + f'{{"name": "{{{{ call.function.name }}}}", "arguments": {_ARGUMENTS}, "id": "{{{{ call.id }}}}"}}'
)
_GEMMA_VALUE = (
    "{% macro write(value) %}{% if value is string %}<escape>{{ value }}<escape>{% elif value is mapping %}{{ '{' }}"
    "{% for key, item in value | dictsort %}{{ '' if loop.first else ',' }}{{ key }}:{{ write(item) }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}{{ '' if loop.first else ',' }}{{ write(item) }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)
_INVOKE = (
    '<invoke name="{{ call.function.name }}">\n'
    + _arguments('<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n')
    + "</invoke>\n"
)
_PYTHON_CALL = "{{ call.function.name }}(" + _arguments("{{ key }}={{ value | tojson }}", ", ") + ")"
_KIMI_CALL = f"<|tool_call_begin|>{{{{ call.id }}}}<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|>"

OWN_TEMPLATES = {
    "granite3": _chat(preamble="{% if tools %}Answer with <|tool_call|> and a list.{% endif %}"),
    "granite3_2": _chat(
        preamble="{% if thinking %}Say 'Here is my thought process:', then 'Here is my response:'.{% endif %}"
    ),
    "granite3_3": _chat(preamble="{% if thinking %}Use <think></think> and <response></response>.{% endif %}"),
    "smollm3": _chat(preamble='{% if tools %}Write <tool_call>{"name": …, "arguments": …}</tool_call>.{% endif %}'),
    "ernie": _chat(
        _each("<tool_call>\n{{ call.function | tojson }}\n</tool_call>", "\n"),
        answer="{% if m.content %}<response>\n{{ m.content }}\n</response>\n{% endif %}",
        prompt="<think>\n",
    ),
    "mistral_list": _chat(
        f"[TOOL_CALLS] [{_each(_MISTRAL_CALL, ', ')}]",
        preamble=_ALTERNATION,
        result=_NINE.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }}{{ m.content }}",
    ),
    "mistral_ids": _chat(
        _each(f"[TOOL_CALLS]{{{{ call.function.name }}}}[CALL_ID]{{{{ call.id }}}}[ARGS]{_ARGUMENTS}")
    ),
    "kimi_k2": _chat(
        f"<|tool_calls_section_begin|>{_each(_KIMI_CALL)}<|tool_calls_section_end|>",
        result="## Return of {{ m.tool_call_id }}\n{{ m.content }}",
    ),
    "minimax_m2": _chat(
        f"<minimax:tool_call>\n{_each(_INVOKE)}</minimax:tool_call>",
        result="<response>{{ m.content }}</response>",
        prompt="<think>\n",
    ),
    "llama_pythonic": _chat(f"[{_each(_PYTHON_CALL, ', ')}]"),
    "functiongemma": _chat(
        _each(
            "<start_function_call>call:{{ call.function.name }}{{ write(call.function.arguments) }}<end_function_call>"
        ),
        preamble=_GEMMA_VALUE,
    ),
    "almost_hermes": _chat(_each("<tool_call>{{ call.function.name }}: " + _ARGUMENTS + "</tool_call>")),
}
