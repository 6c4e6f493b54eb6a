"""`[TOOL_CALLS]name[ARGS]{…}`, and the list of JSON objects that Mistral's models wrote until 2025."""

from dataclasses import dataclass

from batonserve.router.text.tool_syntax.base import NAME
from batonserve.router.text.tool_syntax.cursor import Cursor, Reading
from batonserve.router.text.tool_syntax.json_calls import JsonObjectCalls, NamedJsonCalls
from batonserve.router.text.tool_syntax.lark import Rules, Terminal

_ID = Terminal.of_regex("[a-zA-Z0-9]{9}")
"""A model may make one up. It is not passed on."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MistralCalls(NamedJsonCalls):
    before_id: str = "[CALL_ID]"

    def read_name(self, cursor: Cursor) -> Reading[str]:
        name = yield from cursor.read_run(NAME)
        if (yield from cursor.take(self.before_id)):
            yield from cursor.read_run(NAME)
        return name

    def head_rule(self, name: str, rules: Rules) -> str:
        with_id = rules.sequence(name, self.before_id, _ID, self.before_arguments)
        return rules.rule(super().head_rule(name, rules), with_id)


class MistralListCalls(JsonObjectCalls):
    def tail_rule(self, rules: Rules) -> str:
        with_id = rules.sequence(', "id": "', _ID, '"')
        return f'{with_id}? "}}"'


MISTRAL = MistralCalls(name="mistral", openers={"[TOOL_CALLS]": ""}, before_arguments="[ARGS]", signs=("[ARGS]",))
MISTRAL_LIST = MistralListCalls(
    name="mistral", openers={"[TOOL_CALLS]": "["}, separator=", ", closer="]", signs=("[TOOL_CALLS]",)
)
