"""What a chat template shows, drops and refuses. It is found by trying the template on small chats."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from batonserve.errors import RequestError
from batonserve.router.text.request_body import Json
from batonserve.router.text.tokenizer import Tokenizer

PROBE_ID = "probe0000"
PROBE_NAME = "probe_function"
PROBE_ARGUMENTS = {"probe_key": "probe-value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": PROBE_NAME, "description": "probe-description", "parameters": _PARAMETERS | {"required": []}}
_SYSTEM = {"role": "system", "content": "probe-system"}
_USER = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}

CallStyle = Literal["objects", "strings", "ignored"]


@dataclass(frozen=True)
class TemplateRules:
    shows_tools: bool = False
    needs_whole_tools: bool = False
    """Whether it fails on a function without a description or parameters."""
    calls: CallStyle = "ignored"
    """How it wants the arguments of `tool_calls`."""
    shows_results: bool = False
    one_call_a_turn: bool = False
    takes_cut_arguments: bool = True
    """Whether arguments may be text that is no JSON object."""
    takes_content_with_reasoning: bool = True
    """In a message that has calls."""
    takes_user_after_result: bool = True
    takes_system: bool = True
    shows_system: bool = True
    takes_later_system: bool = True
    """Whether it shows a system message in its place, after any role."""
    takes_repeated_roles: bool = True
    takes_empty_answer: bool = True
    answer_sample: str = ""
    """A chat with an ordinary answer, as it is rendered."""
    call_sample: str = ""
    """A turn that calls `PROBE_NAME` with `PROBE_ARGUMENTS`, from where an answer's content would begin."""

    @property
    def knows_tools(self) -> bool:
        return self.shows_tools or self.calls != "ignored"


def probe_template(tokenizer: Tokenizer, with_tools: bool) -> TemplateRules:
    """A model may have another template for chats with tools."""
    probe = _Probe(tokenizer, with_tools)
    answered = probe.render(_USER, _ANSWER, _USER)
    if _USER["content"] not in answered:
        # A template that refuses the probe's tool knows tools, and may well take a client's.
        rules = probe_template(tokenizer, with_tools=False) if with_tools else TemplateRules()
        return replace(rules, shows_tools=bool(re.search(r"\btools\b", tokenizer.template)))
    with_system = probe.render(_SYSTEM, _USER)
    bare_tool = probe.render(_USER, function={"name": PROBE_NAME})
    calls = probe.call_style()
    return TemplateRules(
        shows_tools=PROBE_NAME in answered,
        needs_whole_tools=not bare_tool,
        calls=calls,
        takes_system=bool(with_system),
        shows_system=_SYSTEM["content"] in with_system,
        takes_later_system=probe.keeps_later_system(calls),
        takes_repeated_roles=bool(probe.render(_USER, _USER)),
        takes_empty_answer=bool(probe.render(_USER, _ANSWER | {"content": ""}, _USER)),
        answer_sample=answered,
        **probe.rules_for_calls(calls),
    )


class _Probe:
    def __init__(self, tokenizer: Tokenizer, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._with_tools = with_tools
        self._in_parts = False
        self._in_parts = _USER["content"] not in self.render(_USER)

    def render(self, *messages: Json, function: Json = _FUNCTION) -> str:
        """Empty if the template refuses the chat."""
        if self._in_parts:
            messages = tuple(each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages)
        tools = [{"type": "function", "function": function}] if self._with_tools else None
        try:
            return self._tokenizer.render(messages, tools, {})
        except RequestError:
            return ""

    def keeps_later_system(self, style: CallStyle) -> bool:
        later = {"role": "system", "content": "probe-later"}
        chats = [[_SYSTEM, later, _USER], [_USER, later], [_USER, _ANSWER, later, _USER]]
        if style != "ignored":
            chats.append([_USER, *_round(style, PROBE_ARGUMENTS), later])
        return all(chat[0]["content"] in self.render(*chat).rpartition(later["content"])[0] for chat in chats)

    def call_style(self) -> CallStyle:
        styles: tuple[CallStyle, ...] = ("objects", "strings")
        for style in styles:
            text = self.render(_USER, *_round(style, PROBE_ARGUMENTS))
            if PROBE_ARGUMENTS["probe_key"] in text and str(PROBE_ARGUMENTS) not in text:
                return style
        return "ignored"

    def rules_for_calls(self, style: CallStyle) -> dict[str, Any]:
        calling, result = _round(style, PROBE_ARGUMENTS)
        called = self.render(_USER, calling, result)
        rules: dict[str, Any] = {
            "shows_results": result["content"] in called,
            "takes_user_after_result": not called or bool(self.render(_USER, calling, result, _USER)),
        }
        if style == "ignored":
            return rules
        twice = self.render(_USER, *_round(style, PROBE_ARGUMENTS, {"probe_key": "probe-second"}))
        thoughtful = calling | _ANSWER | dict.fromkeys(("reasoning_content", "thinking"), "probe-thought")
        return rules | {
            "one_call_a_turn": "probe-second" not in twice,
            "takes_cut_arguments": "probe-cut" in self.render(_USER, *_round("objects", '{"probe_key": "probe-cut')),
            "takes_content_with_reasoning": bool(self.render(_USER, thoughtful, result)),
            "call_sample": _call_sample(called, self.render(_USER, _ANSWER, _USER), result["content"]),
        }


def _round(style: CallStyle, *arguments: Json | str) -> list[Json]:
    """A message with a call for each, and their results."""
    calls = []
    results = []
    for index, given in enumerate(arguments):
        call_id = PROBE_ID[:-1] + str(index)
        function = {"name": PROBE_NAME, "arguments": json.dumps(given) if style == "strings" else given}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": "probe-result", "tool_call_id": call_id, "name": PROBE_NAME})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _call_sample(called: str, answered: str, result: str) -> str:
    """From where the chat with a call differs from that with an ordinary answer, up to the call's result."""
    pairs = enumerate(zip(called, answered, strict=False))
    shared = called[: next((place for place, (one, other) in pairs if one != other), 0)]
    question = _USER["content"]
    if question not in shared:  # the template moves the tools to the last question
        return called.partition(question)[2].partition(result)[0]
    # Both may go on with a tag, so the shared part may end within one.
    start = len(shared) if shared.rfind("<") <= shared.rfind(">") else shared.rfind("<")
    return called[start:].partition(result)[0]
