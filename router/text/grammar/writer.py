"""Turns a request's schema, pattern, choices, tags or tools into one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher
from pydantic import Field

from batonserve.errors import RequestError
from batonserve.router.text.conversation import MAX_TOOLS, Conversation, Function
from batonserve.router.text.grammar.json_schema import Budget, json_rule
from batonserve.router.text.output_formats import OutputFormats
from batonserve.router.text.request_body import Body, Json, parse_json
from batonserve.router.text.tool_syntax.base import ToolFormat
from batonserve.router.text.tool_syntax.lark import ANY_TEXT, MAX_GRAMMAR_CHARACTERS, Markers, Rules, string
from batonserve.sampling_params import GUIDES, SamplingParams

Check = Callable[[str, bool, str], str]
"""Takes a grammar, whether a client wrote it, and the field to blame. Gives it as llguidance takes it."""


class Structure(Body):
    begin: str = Field(max_length=1024)
    json_schema: Json = Field({}, alias="schema")
    end: str = Field(max_length=1024)


class StructuralTag(Body):
    structures: list[Structure] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)
    triggers: list[str] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class GrammarWriter:
    def __init__(self, markers: Mapping[str, int], formats: OutputFormats, check: Check) -> None:
        self._markers = Markers(markers)
        self._formats = formats
        self._check = check

    def write(self, params: SamplingParams, chat: Conversation | None) -> str | None:
        guide = next((name for name in GUIDES if getattr(params, name) is not None), None)
        functions = chat.callable_functions() if chat else []
        has_calls = chat is not None and bool(functions) and (guide is not None or _restricts(chat, functions))
        field = "tools" if has_calls else guide
        if field is None:
            return None
        try:
            if chat and has_calls:
                return self._checked_calls(functions, chat, params, guide)
            grammar = self._checked(self._guided(params, field), field, foreign=field == "guided_grammar")
            form = self._formats.tools
            if chat and form and form.frames_text and not chat.begun_answer:
                return self._checked(self._framed(grammar, form), field)
            return grammar
        except RequestError as error:
            error.param = error.param or field
            raise

    def _checked(self, text: str, field: str, foreign: bool = False) -> str:
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{field} makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters.", field)
        return self._check(text, foreign, field)

    def _guided(self, params: SamplingParams, field: str) -> str:
        match field:
            case "guided_json":
                return f"start: {json_rule(_document(params.guided_json, field))}"
            case "guided_regex":
                return LLMatcher.grammar_from_regex(params.guided_regex or "")
            case "guided_choice":
                if not params.guided_choice:
                    raise RequestError("guided_choice is empty.", field)
                return f"start: CHOICE\nCHOICE: {' | '.join(map(string, params.guided_choice))}"
            case "guided_grammar":
                return params.guided_grammar or ""
        return self._structural(_document(params.structural_tag, field))

    def _framed(self, grammar: str, form: ToolFormat) -> str:
        """The grammar of an answer's content, within the markup that the model puts around any content."""
        inner = json.loads(grammar)["grammars"] if grammar.lstrip().startswith("{") else [{"lark_grammar": grammar}]
        inner[0].setdefault("name", "content")
        rules = Rules(self._markers)
        outer = rules.grammar(form.answer_rule(f"@{inner[0]['name']}", rules))
        return json.dumps({"grammars": [{"lark_grammar": outer}, *inner]}, ensure_ascii=False)

    def _checked_calls(
        self, functions: list[Function], chat: Conversation, params: SamplingParams, guide: str | None
    ) -> str:
        """A function that is not strict is never the reason for a refusal."""
        if guide not in (None, "guided_json") and not chat.must_call:
            raise RequestError(f"{guide} cannot be combined with tools. Set tool_choice to 'none'.", guide)
        schema = _document(params.guided_json, guide) if guide and not chat.must_call else None
        try:
            return self._checked(self._calls(functions, chat, schema, Budget()), "tools")
        except RequestError as error:
            if error.status != 400 or all(function.strict for function in functions):
                raise
        return self._checked(self._calls(functions, chat, schema, Budget(outlines_only=True)), "tools")

    def _calls(self, functions: list[Function], chat: Conversation, schema: Json | None, budget: Budget) -> str:
        """With a `schema`, the answer is either calls or JSON."""
        form = self._formats.known_tools()
        rules = Rules(self._markers, budget)
        answer = None if schema is None else rules.rule(json_rule(schema, budget=budget))
        # The strict ones cannot be relaxed, so they take their share of the budget first.
        by_strictness = sorted(functions, key=lambda function: not function.strict)
        call = rules.rule(*(_call_rule(form, function, rules) for function in by_strictness))
        if not (answer or chat.must_call):
            return rules.grammar(form.text_or_calls_rule(call, chat.one_call, rules))
        calls = form.calls_rule(call, chat.one_call, rules)
        if self._formats.reasoning and not form.frames_text:  # models leave a blank line after their reasoning
            calls = rf"/\n{{1,2}}/? {calls}"
        return rules.grammar(f"{calls} | {form.answer_rule(answer, rules)}" if answer else calls)

    def _structural(self, document: Any) -> str:
        """Free text, in which a trigger must go on as one of the structures that begin with it."""
        try:
            tag = StructuralTag.check(document)
        except RequestError as error:
            raise RequestError(f"structural_tag: {error}", "structural_tag") from None
        rules = Rules(self._markers)
        lazy: dict[str, str] = {}
        choices = []
        for structure in tag.structures:
            begin = structure.begin
            trigger = next((trigger for trigger in tag.triggers if trigger and begin.startswith(trigger)), None)
            if trigger is None:
                raise RequestError(f"No trigger begins the structure {begin!r:.80}.", "structural_tag")
            if self._markers.pattern.match(begin):  # free text cannot hold such a token, so it is a trigger by itself
                head = f"TEXT {rules.sequence(begin)}"
            else:
                head = f"{lazy.setdefault(trigger, f'until_{len(lazy)}')} {rules.sequence(begin[len(trigger) :])}"
            body = rules.rule(json_rule(structure.json_schema, budget=rules.budget))
            choices.append(f"{head} {body} {rules.sequence(structure.end)}")
        untils = [f"{name}[lazy]: TEXT {string(trigger)}" for trigger, name in lazy.items()]
        return "\n".join([rules.grammar(f"{rules.rule(*choices)}* TEXT"), *untils, f"TEXT: {ANY_TEXT}"])


def _restricts(chat: Conversation, functions: list[Function]) -> bool:
    """Whether the request promises anything of its calls."""
    return chat.must_call or len(functions) < len(chat.tools) or any(function.strict for function in functions)


def _call_rule(form: ToolFormat, function: Function, rules: Rules) -> str:
    try:
        return form.call_rule(function, rules)
    except RequestError as error:
        raise RequestError(f"The function {function.name}: {error}", "tools", code=error.code) from None


def _document(value: Any, field: str) -> Json:
    document = parse_json(value, field) if isinstance(value, str) else value
    if not isinstance(document, dict):
        raise RequestError(f"{field} must be a JSON object.", field)
    return document
