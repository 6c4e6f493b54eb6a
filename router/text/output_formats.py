"""How model families mark up their reasoning and their tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from batonserve.router.text.request_body import Json
from batonserve.thinking import Section

THINK_START, THINK_END = "<think>", "</think>"
_RESPONSE_TAGS = ("<response>", "</response>")
_ANSWER_MARKUP = re.compile(
    r"think|thought|reasoning|channel|(tool|function).?(call|sep)|arg(s|_key|_value)\b|call_id|python_tag|DSML"
    r'|^</?(response|answer)>$|^<\|"\|>$',
    re.IGNORECASE,
)
_TURN_MARKUP = re.compile(
    r"user|human|system|developer|assistant|turn|role|im_|eo[mst]|end.?of.?(text|sentence)"
    r"|tool|output|result|observation|image|video|audio|vision",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ReasoningFormat:
    first: Section
    """How an answer begins, if the prompt has neither opened nor closed the reasoning."""
    dropped: tuple[str, ...] = ()
    """Markup that is no part of the content."""


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object of a name and arguments. Without an `opener`, calls are the whole answer."""

    opener: str = ""
    closer: str = ""
    arguments: str = "arguments"
    separator: str = "\n"
    dropped: tuple[str, ...] = ()

    def around(self, name: str) -> tuple[str, str]:
        """A call's text before and after its arguments."""
        gap = "\n" if self.opener else ""
        return f'{self.opener}{gap}{{"name": "{name}", "{self.arguments}": ', f"}}{gap}{self.closer}"

    def write(self, name: str, arguments: object) -> str:
        return json.dumps(arguments, ensure_ascii=False).join(self.around(name))


_HERMES = ToolFormat("<tool_call>", "</tool_call>")
_ERNIE = ToolFormat("<tool_call>", "</tool_call>", dropped=_RESPONSE_TAGS)

TOOL_FORMATS = {
    "hermes": _HERMES,
    "qwen": _HERMES,
    "llama3-json": ToolFormat(arguments="parameters", separator="; ", dropped=("<|python_tag|>",)),
    "ernie-x1": _ERNIE,
    "ernie-45-vl-thinking": _ERNIE,
}
REASONING_FORMATS = {
    "qwen3": ReasoningFormat("undecided"),
    "deepseek-r1": ReasoningFormat("reasoning"),
    "ernie-x1": ReasoningFormat("reasoning", _RESPONSE_TAGS),
    "ernie-45-vl": ReasoningFormat("reasoning"),
    "ernie-45-vl-thinking": ReasoningFormat("reasoning"),
}


def tool_format(setting: str, template: str) -> ToolFormat:
    if setting == "auto":
        setting = "llama3-json" if "ipython" in template else "ernie-x1" if "<response>" in template else "hermes"
    return TOOL_FORMATS[setting]


def is_answer_markup(token: str, is_reserved: bool) -> bool:
    """Whether a model writes this control token within its own turn, so that history may bring it back.

    That is the markup of reasoning and of calls. So is a token that a reply shows and the template has no use for,
    such as a box's corner, unless its name tells of turns. One that is special or in the template `is_reserved`.
    """
    return bool(_ANSWER_MARKUP.search(token)) or not (is_reserved or _TURN_MARKUP.search(token))


def spell_out_tools(
    messages: list[Json], tools: list[Json], form: ToolFormat, seal: Callable[[str], str] = str
) -> list[Json]:
    """For a chat template that knows no tools: put them, their calls and their results into the messages' text.

    The markup that this adds goes through `seal`, as a template's own would.
    """
    form = replace(form, opener=seal(form.opener), closer=seal(form.closer))
    result_opener, result_closer = map(seal, ("<tool_response>", "</tool_response>"))
    spelled = []
    for message in messages:
        calls = [form.write(**call["function"]) for call in message.get("tool_calls", ())]
        role, content = message["role"], "\n".join(filter(None, [message["content"], form.separator.join(calls)]))
        if role == "tool":
            role, content = "user", f"{result_opener}\n{content}\n{result_closer}"
        spelled.append({**message, "role": role, "content": content})
    if not tools:
        return spelled
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{'{...}'.join(form.around('NAME'))}"
    if spelled[0]["role"] != "system":
        return [{"role": "system", "content": guide}, *spelled]
    return [{"role": "system", "content": f"{spelled[0]['content']}\n\n{guide}"}, *spelled[1:]]
