"""`call:name{key:<|"|>text<|"|>,other:[1,2]}`: Gemma 4, and FunctionGemma with other tags."""

import json
from dataclasses import dataclass, replace
from typing import Any

from batonserve.router.text.conversation import Function
from batonserve.router.text.grammar.json_schema import json_rule
from batonserve.router.text.tool_syntax.base import Seal
from batonserve.router.text.tool_syntax.lark import Rules
from batonserve.router.text.tool_syntax.listed_calls import PythonicCalls
from batonserve.router.text.tool_syntax.literals import Notation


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

    def call_rule(self, function: Function, rules: Rules) -> str:
        """The arguments are one object, in the notation of those within it."""
        quote = (rules.tag(self.quote), self.quote)
        arguments = json_rule(function.arguments_schema, not function.strict, rules.budget, quote)
        return f"{rules.sequence(function.name)} {rules.rule(arguments)}"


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
