"""Renders a chat with the model's template, so that the control tokens which are meant come out sealed."""

import contextlib
import datetime
import re
from collections.abc import Mapping

import jinja2

from batonserve.errors import RequestError
from batonserve.router.call import current_call
from batonserve.router.text.request_body import Json
from batonserve.router.text.template.control_tokens import Spellings
from batonserve.router.text.tokenizer import Tokenizer

# transformers' own strftime_now reads the host's clock in its time zone, and a variable cannot be a function.
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format.replace('%%', '\\0')) %}"
    "{% for code, value in strftime_codes.items() %}{% set result.text = result.text.replace(code, value) %}"
    "{% endfor %}{{ result.text.replace('\\0', '%') }}{% endmacro %}\n"
)
_STRFTIME_CODES = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZf"]
_DATE_VARIABLES = {"date_string": "%d %b %Y", "current_date": "%Y-%m-%d"}
"""Templates that print a date without `strftime_now` read it from one of these."""
_LITERALS = ("data", "string")
"""Jinja's names for the text between a template's tags, and the strings in them."""
_THEN_A_ROLE = re.compile(
    r"""\s*([+~]|\{\{-?)\s*(m|msg|message|messages\[-?\w+\])(\.role|\[['"]role['"]\])\s*(\|\s*\w+\s*)*([+~]|-?\}\})"""
)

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


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, image_token: str | None, image_aliases: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._control = tokenizer.control
        self._special_tokens = {name: self._control.seal(text) for name, text in tokenizer.special_tokens.items()}
        self._strftime_codes: list[str] = []
        if "strftime_now" in tokenizer.template:
            self._strftime_codes = _STRFTIME_CODES + re.findall(r"%[-_0^][a-zA-Z]", tokenizer.template)
        self._sealed_sources = {}
        for source in tokenizer.templates:
            aliased = Spellings(image_aliases).replace(source, lambda _: image_token or "")
            self._sealed_sources[source] = self._seal_source(aliased)
        self._reasoning_names = [name for name in ("reasoning", "thinking") if self._reads_field(name)]
        kept = [
            spelling
            for spelling, token in self._control.tokens.items()
            if spelling != image_token and _is_answer_markup(spelling, token.special or spelling in tokenizer.template)
        ]
        self._answer_markup = Spellings(kept)

    def prepare(self, message: Json) -> Json:
        """An assistant's content keeps the markup of reasoning and calls, and its reasoning gets each usual name."""
        if message["role"] == "assistant":
            message = message | {"content": self._answer_markup.replace(message["content"], self._control.seal_start)}
        if "reasoning_content" in message:
            message = message | dict.fromkeys(self._reasoning_names, message["reasoning_content"])
        return message

    def render(self, messages: list[Json], tools: list[Json], variables: Json, date: datetime.datetime | None) -> str:
        source = self._sealed_sources[self._tokenizer.template_for(tools or None)]
        if date:
            variables = {name: date.strftime(form) for name, form in _DATE_VARIABLES.items()} | variables
        now = date or datetime.datetime.fromtimestamp(current_call().began, datetime.UTC)
        text = self._render(source, messages, tools, variables, now)
        if variables.get("documents") and text == self._without_documents(source, messages, tools, variables, now):
            raise RequestError("The model's chat template ignores documents. Put them in a message.", "documents")
        return text

    def _without_documents(
        self, source: str, messages: list[Json], tools: list[Json], variables: Json, now: datetime.datetime
    ) -> str | None:
        try:
            return self._render(source, messages, tools, variables | {"documents": None}, now)
        except RequestError:  # the template insists on them
            return None

    def _render(self, source: str, messages: list[Json], tools: list[Json], given: Json, now: datetime.datetime) -> str:
        codes = {code: now.strftime(code) for code in self._strftime_codes}
        variables = self._special_tokens | given | {"strftime_codes": codes}
        try:
            return self._tokenizer.render(messages, tools or None, variables, source)
        except RequestError as error:
            raise RequestError(self._control.unseal(str(error)), error.param) from None

    def _reads_field(self, name: str) -> bool:
        return bool(re.search(rf"""\.{name}\b|['"]{name}['"]""", self._tokenizer.template))

    def _seal_source(self, source: str) -> str:
        """Seal the control tokens in a template's text and strings."""
        try:
            lexemes = _lex(source)
            literals = {index: _value(*lexeme) for index, lexeme in enumerate(lexemes) if lexeme[0] in _LITERALS}
        except (jinja2.TemplateSyntaxError, UnicodeDecodeError):
            return source  # Every chat is refused with the cause, and plain prompts still work.

        def write(values: Mapping[int, str]) -> str:
            texts = (_literal(kind, values[i]) if i in values else text for i, (kind, text) in enumerate(lexemes))
            return _STRFTIME_NOW * ("strftime_now" in source) + "".join(texts)

        # Some put a token together, as in '<|' + role + '|>'. Such a start is sealed if a role follows it, or if it is
        # seen to make tokens in harmless chats. Any other may be followed by a client's text, as in '<' + key + '>'.
        literals = {index: self._control.seal(value) for index, value in literals.items()}
        candidates = {}
        for index, sealed in self._with_sealed_ends(literals).items():
            if _THEN_A_ROLE.match("".join(text for _, text in lexemes[index + 1 : index + 30])):
                literals[index] = sealed
            else:
                candidates[index] = sealed
        unsealed = self._count_unsealed(write(literals)) if candidates else 0
        for index, sealed in candidates.items():
            left = self._count_unsealed(write(literals | {index: sealed})) if unsealed else 0
            if left < unsealed:
                literals[index] = sealed
                unsealed = left
        return write(literals)

    def _with_sealed_ends(self, literals: Mapping[int, str]) -> dict[int, str]:
        """Those that end in the first characters of a control token, with these sealed."""
        starts = {spelling[:length] for spelling in self._control.tokens for length in range(1, len(spelling))}
        longest = max(map(len, starts), default=0)
        sealed = {}
        for index, value in literals.items():
            ends = (value[-length:] for length in range(longest, 0, -1))
            if end := next((end for end in ends if end in starts), None):
                sealed[index] = value.removesuffix(end) + self._control.seal_start(end)
        return sealed

    def _count_unsealed(self, source: str) -> int:
        count = 0
        for messages, tools, variables in _harmless_chats():
            with contextlib.suppress(RequestError):
                text = self._render(source, messages, tools, variables, datetime.datetime.now(datetime.UTC))
                count += len(self._control.spellings.find_all(text))
        return count


def _is_answer_markup(token: str, is_reserved: bool) -> bool:
    """Whether a model writes this control token within its own turn, so that history may bring it back.

    That is the markup of reasoning and of calls. So is a token that a reply shows and the template has no use for,
    such as a box's corner, unless its name tells of turns. One that is special or in the template `is_reserved`.
    """
    return bool(_ANSWER_MARKUP.search(token)) or not (is_reserved or _TURN_MARKUP.search(token))


def _lex(source: str) -> list[tuple[str, str]]:
    """Each lexeme's kind and text. Jinja drops the space before a tag like `{%-`, which may part it from a brace."""
    lexemes = []
    for _, kind, text in jinja2.Environment(keep_trailing_newline=True).lex(source):
        strips = kind not in _LITERALS and text.startswith(("{%-", "{{-", "{#-"))
        lexemes.append((kind, f" {text}" if strips else text))
    return lexemes


def _value(kind: str, text: str) -> str:
    """What Jinja makes of a literal's source."""
    return text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape") if kind == "string" else text


def _literal(kind: str, value: str) -> str:
    return ascii(value) if kind == "string" else value


def _harmless_chats() -> list[tuple[list[Json], list[Json], Json]]:
    """Messages, tools and variables that lead a template through its branches. It may refuse some."""
    system = {"role": "system", "content": "Hello"}
    user = {"role": "user", "content": "Hello"}
    answer = {"role": "assistant", "content": "Hello", "reasoning_content": "Hello"}
    picture = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}
    call = {"id": "123456789", "type": "function", "function": {"name": "greet", "arguments": {"whom": "all"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "Hello", "tool_call_id": call["id"], "name": "greet"}
    parameters = {"type": "object", "properties": {"whom": {"type": "string", "description": "Hello"}}}
    tools = [{"type": "function", "function": {"name": "greet", "description": "Hello", "parameters": parameters}}]
    return [
        ([user, answer, user], [], {"enable_thinking": False}),
        ([system, user, answer], [], {"enable_thinking": True, "add_generation_prompt": False}),
        ([user], [], {"documents": [{"title": "Hello", "text": "Hello"}]}),
        ([picture], [], {}),
        ([user], tools, {}),
        ([user, calling, result], tools, {}),
    ]
