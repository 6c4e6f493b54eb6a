"""`call:name{key:<|"|>text<|"|>,other:[1,2]}`: Gemma 4, and FunctionGemma with other tags."""

import json
from dataclasses import dataclass, replace
from typing import Any

from batonserve.router.text.json_schema import ANY_TEXT, Argument
from batonserve.router.text.tool_syntax.base import Seal
from batonserve.router.text.tool_syntax.lark import Rules, Terminal
from batonserve.router.text.tool_syntax.listed_calls import PythonicCalls, python_constants
from batonserve.router.text.tool_syntax.literals import Notation
from batonserve.router.text.tool_syntax.parameter_types import Types


@dataclass(frozen=True, kw_only=True, eq=False)
class GemmaCalls(PythonicCalls):
    quote: str
    """On both sides of a string, which has no escapes."""

    @property
    def notation(self) -> Notation:
        return Notation(quotes=('"',), raw_quotes=(self.quote,))

    def write_value(self, value: Any, seal: Seal) -> str:
        if isinstance(value, str):
            return seal(self.quote) + value + seal(self.quote)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write_value(item, seal)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(self.write_value(item, seal) for item in value) + "]"
        return json.dumps(value)

    def in_order(self, arguments: list[Argument]) -> list[Argument]:
        """As the template sorts them, in declarations and in calls."""
        return sorted(arguments, key=lambda argument: argument.name.lower())

    def value_rule(self, argument: Argument, types: Types, rules: Rules) -> str:
        ways = [argument.other, *python_constants(argument, types)] if argument.other else []
        if argument.text:
            text = rules.terminal(Terminal.without([self.quote]))
            if argument.text != ANY_TEXT:
                text &= Terminal(argument.text)
            ways.append(rules.sequence(self.quote, text, self.quote))
        return rules.rule(*ways)


GEMMA_4 = GemmaCalls(
    name="gemma4",
    openers={"<|tool_call>": "call:"},
    after_name="{",
    after_key=":",
    quote='<|"|>',
    between_arguments=",",
    after_arguments="}",
    closer="<tool_call|>",
    stops=("<|tool_response>",),
    signs=("<|tool_call>",),
)
FUNCTION_GEMMA = replace(
    GEMMA_4,
    name="functiongemma",
    openers={"<start_function_call>": "call:"},
    quote="<escape>",
    closer="<end_function_call>",
    stops=("<start_function_response>",),
    signs=("<start_function_call>",),
)
