"""Turns a request's schema, pattern, choices, tags or tools into one grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher
from pydantic import Field

from batonserve.errors import RequestError
from batonserve.router.text.conversation import MAX_TOOLS, Conversation, Function
from batonserve.router.text.json_schema import json_rule
from batonserve.router.text.output_formats import ToolFormat
from batonserve.router.text.request_body import Body, Json, parse_json
from batonserve.sampling_params import GUIDES, SamplingParams

MAX_GRAMMAR_CHARACTERS = 2**18
_TEXT = r"TEXT: /(.|\n)*/"


@dataclass(frozen=True)
class Grammar:
    text: str
    field: str
    """The request's field to blame for it."""
    foreign: bool = False
    """The client wrote it, in Lark or GBNF."""

    def __post_init__(self) -> None:
        if len(self.text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{self.field} makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters.", self.field)


class Structure(Body):
    begin: str = Field(max_length=1024)
    json_schema: Json = Field({}, alias="schema")
    end: str = Field(max_length=1024)


class StructuralTag(Body):
    structures: list[Structure] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)
    triggers: list[str] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class GrammarWriter:
    def __init__(self, markers: Mapping[str, int], form: ToolFormat) -> None:
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")
        self._form = form

    def write(self, params: SamplingParams, chat: Conversation | None) -> Grammar | None:
        field = next((name for name in GUIDES if getattr(params, name) is not None), None)
        functions = chat.callable_functions() if chat else []
        if chat and functions and (field or chat.must_call or any(function.strict for function in functions)):
            return Grammar(self._calls(functions, chat, params, field), "tools")
        match field:
            case "guided_json":
                return Grammar(f"start: {json_rule(_document(params.guided_json, field))}", field)
            case "guided_regex":
                return Grammar(LLMatcher.grammar_from_regex(params.guided_regex or ""), field)
            case "guided_choice":
                if not params.guided_choice:
                    raise RequestError("guided_choice is empty.", field)
                return Grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, params.guided_choice))}", field)
            case "guided_grammar":
                return Grammar(params.guided_grammar or "", field, foreign=True)
            case "structural_tag":
                return Grammar(self._structural(_document(params.structural_tag, field)), field)
        return None

    def _calls(self, functions: list[Function], chat: Conversation, params: SamplingParams, field: str | None) -> str:
        form, tags = self._form, []
        for function in functions:
            schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
            before, after = form.around(function.name)
            tags.append((before, json_rule(schema, lenient=not function.strict), after))
        if field not in (None, "guided_json") and not chat.must_call:
            raise RequestError(f"{field} cannot be combined with tools. Set tool_choice to 'none'.", field)
        if form.opener and not (field or chat.must_call):
            return self._within_text(tags, [form.opener])

        otherwise = "" if chat.must_call else r" | /\s*[^{\s](.|\n)*/"
        if field and not chat.must_call:
            otherwise = f" | {json_rule(_document(params.guided_json, field))}"
        more = "" if chat.one_call else f" ({self._literal(form.separator)} call)*"
        calls = " | ".join(f"{self._literal(before)} {body} {self._literal(after)}" for before, body, after in tags)
        return f"start: call{more}{otherwise}\ncall: {calls}"

    def _structural(self, document: Any) -> str:
        try:
            tag = StructuralTag.check(document)
        except RequestError as error:
            raise RequestError(f"structural_tag: {error}", "structural_tag") from None
        tags = [(structure.begin, json_rule(structure.json_schema), structure.end) for structure in tag.structures]
        return self._within_text(tags, tag.triggers)

    def _within_text(self, tags: list[tuple[str, str, str]], triggers: list[str]) -> str:
        """Free text, in which a trigger must go on as one of the tags that begin with it."""
        rules: dict[str, str] = {}
        choices = []
        for begin, body, end in tags:
            trigger = next((trigger for trigger in triggers if trigger and begin.startswith(trigger)), None)
            if trigger is None:
                raise RequestError(f"No trigger begins the structure {begin!r:.80}.", "structural_tag")
            if self._marker.match(begin):  # free text cannot hold such a token, so it is a trigger by itself
                head = f"TEXT {self._literal(begin)}"
            else:
                head = f"{rules.setdefault(trigger, f'until_{len(rules)}')} {self._literal(begin[len(trigger) :])}"
            choices.append(f"{head} {body} {self._literal(end)}")
        untils = [f"{name}[lazy]: TEXT {_quoted(trigger)}" for trigger, name in rules.items()]
        return "\n".join(["start: tag* TEXT", f"tag: {' | '.join(choices)}", *untils, _TEXT])

    def _literal(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else _quoted(part) for part in parts)


def _document(value: Any, field: str) -> Json:
    document = parse_json(value, field) if isinstance(value, str) else value
    if not isinstance(document, dict):
        raise RequestError(f"{field} must be a JSON object.", field)
    return document


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
