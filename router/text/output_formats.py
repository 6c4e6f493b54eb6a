"""Chooses how a model's reasoning and tool calls are marked up, from its chat template or from the settings."""

import json
from dataclasses import dataclass, replace

from batonserve.errors import BatonError, RequestError
from batonserve.messages import Record
from batonserve.router.text import reasoning
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.events import ToolCallDelta
from batonserve.router.text.reasoning import REASONING_FORMATS, ReasoningFormat, recognise_reasoning
from batonserve.router.text.template.rules import PROBE_ARGUMENTS, PROBE_ID, PROBE_NAME, TemplateRules, probe_template
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_formats import RECOGNISED, TOOL_FORMATS
from batonserve.router.text.tool_formats.harmony import HARMONY
from batonserve.router.text.tool_formats.hermes import ERNIE, HERMES
from batonserve.router.text.tool_parser import Markup, ToolCallParser
from batonserve.router.text.tool_syntax.base import Call, ToolFormat
from batonserve.router.text.tool_syntax.parameter_types import ParameterTypes
from batonserve.settings import Settings

_UNKNOWN = (
    "This model's chat template has tools in a format that Baton does not know. "
    "If the model writes one that Baton knows, serve it with --tool-call-parser."
)


@dataclass(frozen=True)
class OutputFormats:
    tools: ToolFormat | None
    """None if the template has tools in a format that Baton does not know."""
    reasoning: ReasoningFormat | None
    rules: TemplateRules
    rules_without_tools: TemplateRules
    settings: Settings

    @classmethod
    def choose(cls, tokenizer: Tokenizer, settings: Settings) -> "OutputFormats":
        rules = probe_template(tokenizer, with_tools=True)
        rules_without_tools = probe_template(tokenizer, with_tools=False) if len(tokenizer.templates) > 1 else rules
        source = "\n".join(tokenizer.templates)
        thoughts = _choose_reasoning(tokenizer, settings.reasoning_parser or "auto", source, rules)
        tools: ToolFormat | None
        if settings.tool_call_parser != "auto":
            tools = _named_tools(tokenizer, settings.tool_call_parser, source, rules)
        elif thoughts and thoughts.start == reasoning.HARMONY.start:
            tools = HARMONY
        else:
            tools = _recognise_tools(RECOGNISED, source, rules) if rules.knows_tools else HERMES
            if tools is HERMES and reasoning.RESPONSE_TAGS[0] in rules.answer_sample:
                tools = ERNIE
        return cls(tools, thoughts, rules, rules_without_tools, settings)

    def known_tools(self, field: str = "tools") -> ToolFormat:
        if self.tools is None:
            raise RequestError(_UNKNOWN, field, code="unknown_tool_format")
        return self.tools

    def markup(self, chat: Conversation, record: Record) -> Markup:
        """What to look for in the answers to this chat."""
        functions = {function.name: ParameterTypes(function.parameters) for function in chat.callable_functions()}
        dropped = self.reasoning.dropped if self.reasoning else ()
        is_unasked = self.reasoning and self.reasoning.needs_asking and not record.thinking
        is_guided = record.grammar is not None and not functions
        return Markup(
            dropped=() if is_unasked or is_guided else dropped,
            form=self.tools if self.tools and (functions or self.tools.frames_text) else None,
            functions=functions,
            one_call=chat.one_call,
            must_call=chat.must_call,
            continues=bool(chat.begun_answer),
            separates_reasoning=self.reasoning is not None,
        )

    def describe(self) -> str:
        """One line for the operator."""
        return f"Tool calls: {self._describe_tools()}. Reasoning: {self._describe_reasoning()}."

    def _describe_tools(self) -> str:
        if self.tools is None:
            return "refused, since the chat template's format is unknown (see --tool-call-parser)"
        if self.settings.tool_call_parser != "auto":
            origin = "from --tool-call-parser"
        else:
            origin = "from the chat template" if self.rules.knows_tools else "the chat template has no tools"
        return f"{self.tools.name} ({origin}{'' if self.rules.shows_tools else '; Baton lists them in the prompt'})"

    def _describe_reasoning(self) -> str:
        if self.reasoning is None:
            return "not separated" if self.settings.reasoning_parser == "none" else "none in the chat template"
        is_named = self.settings.reasoning_parser not in (None, "auto")
        origin = f"--reasoning-parser {self.reasoning.name}" if is_named else "the chat template"
        return f"between {self.reasoning.start!r} and {self.reasoning.end!r} (from {origin})"


def _choose_reasoning(tokenizer: Tokenizer, name: str, source: str, rules: TemplateRules) -> ReasoningFormat | None:
    if name == "none":
        return None
    shown = recognise_reasoning(source, rules.answer_sample)
    if name == "auto":
        return shown
    spellings = REASONING_FORMATS[name]
    form = shown if shown and shown in spellings else spellings[0]
    if not (form.is_text or form.end in source or form.start in source) and len(form.thinking(tokenizer).end) > 1:
        raise BatonError(f"--reasoning-parser {name} needs the token {form.end}, which this model's tokenizer lacks.")
    return replace(form, name=name.replace("-", "_"))


def _named_tools(tokenizer: Tokenizer, name: str, source: str, rules: TemplateRules) -> ToolFormat:
    spellings = TOOL_FORMATS[name]
    # A template without tools tells nothing, but the tokenizer may.
    return _recognise_tools(spellings, " ".join([source, *tokenizer.control.tokens]), rules) or spellings[0]


def _recognise_tools(forms: tuple[ToolFormat, ...], source: str, rules: TemplateRules) -> ToolFormat | None:
    """A format is the template's if it reads back the call that the template writes."""
    if rules.calls == "ignored":
        return next((form for form in forms if form.signs and all(sign in source for sign in form.signs)), None)
    readers = [form for form in forms if _reads_back(form, rules.call_sample)]
    call = Call("", PROBE_NAME, PROBE_ARGUMENTS)
    return max(readers, key=lambda form: form.write([call]) in rules.call_sample, default=None)


def _reads_back(form: ToolFormat, sample: str) -> bool:
    if form.opener not in sample:
        return False
    sample = sample.replace(PROBE_ID, form.call_id(0, PROBE_NAME))
    parser = ToolCallParser(Markup(form=form, functions={PROBE_NAME: ParameterTypes(None)}, one_call=True))
    calls = [event for event in parser.feed(sample, last=True) if isinstance(event, ToolCallDelta)]
    try:
        return [(call.name, json.loads(call.arguments)) for call in calls] == [(PROBE_NAME, PROBE_ARGUMENTS)]
    except ValueError:
        return False
