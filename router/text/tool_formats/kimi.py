"""Kimi K2 names a function only in the call's id: `functions.NAME:INDEX`, counted through the whole chat."""

import re

from batonserve.router.text.tool_syntax.base import NAME, Call
from batonserve.router.text.tool_syntax.cursor import Cursor, Reading
from batonserve.router.text.tool_syntax.json_calls import NamedJsonCalls
from batonserve.router.text.tool_syntax.lark import Rules, Terminal


class KimiCalls(NamedJsonCalls):
    def call_id(self, index: int, name: str) -> str:
        return f"functions.{name}:{index}"

    def read_name(self, cursor: Cursor) -> Reading[str]:
        call_id = yield from cursor.read_run(NAME)
        return re.sub(r":[0-9]+\Z", "", call_id.removeprefix("functions."))

    def write_name(self, call: Call) -> str:
        return call.id

    def head_rule(self, name: str, rules: Rules) -> str:
        index = Terminal.of_regex("[0-9]{1,6}")
        return rules.sequence(self.before_name, f"functions.{name}:", index, self.before_arguments)


KIMI_K2 = KimiCalls(
    name="kimi_k2",
    openers={"<|tool_calls_section_begin|>": ""},
    before_name="<|tool_call_begin|>",
    before_arguments="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
)
