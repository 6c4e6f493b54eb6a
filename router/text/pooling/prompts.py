"""Makes the tokens that a pooling model reads, as sentence-transformers does: of a text, or of a query and a document.

Through a template, a client's text stays text. Without one it is a raw prompt, which may spell control tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batonserve.errors import RequestError
from batonserve.models.pooling import Prompts
from batonserve.router.text.prompt_encoder import PromptEncoder
from batonserve.router.text.request_body import Json
from batonserve.router.text.tokenizer import Tokenizer

PAIR_ROLES = ("query", "document")
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN3_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Texts(NamedTuple):
    """One input."""

    prompt: str
    contents: tuple[str, ...]
    """A text, or a query and a document."""


class Options(NamedTuple):
    field: str
    """That an error names."""
    add_special_tokens: bool | None
    variables: Json
    most_tokens: int | None
    """A longer input is cut to this."""


Render = Callable[[Texts, Json], str]
"""Gives a prompt in which the control tokens that are meant are sealed."""


class PlainFormat:
    """The texts, joined by the tokenizer's own special tokens. A cut spares those."""

    def __init__(self, tokenizer: Tokenizer, encoder: PromptEncoder) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._frames = {count: _frame(tokenizer, count) for count in (1, 2)}

    def encode(self, texts: Texts, options: Options) -> list[int]:
        if options.variables:
            raise RequestError("chat_template_kwargs needs a template, and none is applied.", "chat_template_kwargs")
        first, *others = texts.contents
        parts = [self._encoder.text(text, options.field, False) for text in (texts.prompt + first, *others)]
        frame = [[]] * (len(parts) + 1) if options.add_special_tokens is False else self._frames[len(parts)]
        if options.most_tokens:
            room = _room_for_text(options.most_tokens, sum(map(len, frame)))
            shares = _longest_first([len(part) for part in parts], room)
            parts = [part[:share] for part, share in zip(parts, shares, strict=True)]
        tokens = list(frame[0])
        for part, after in zip(parts, frame[1:], strict=True):
            tokens += part + after
        return tokens

    def prompt_length(self, prompt: str, options: Options) -> int:
        """The leading tokens of an input that stand for this prompt."""
        if not prompt:
            return 0
        tokens = self._encoder.text(prompt, options.field, options.add_special_tokens is not False)
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.special_ids)


class TemplateFormat:
    """A cut spares what the template writes after the texts, since that is where the model answers."""

    def __init__(self, render: Render, encoder: PromptEncoder) -> None:
        self._render = render
        self._encoder = encoder

    def encode(self, texts: Texts, options: Options) -> list[int]:
        tokens = self._tokens(texts, options)
        if not options.most_tokens or len(tokens) <= options.most_tokens:
            return tokens
        ending = self._ending(texts, options)
        return tokens[: _room_for_text(options.most_tokens, len(ending))] + ending

    def reads_prompt(self, contents: int, variables: Json) -> bool:
        one, other = (self._render(Texts(prompt, ("text",) * contents), variables) for prompt in ("one", "other"))
        return one != other

    def _tokens(self, texts: Texts, options: Options) -> list[int]:
        text = self._render(texts, options.variables)
        return self._encoder.rendered(text, options.field, bool(options.add_special_tokens))

    def _ending(self, texts: Texts, options: Options) -> list[int]:
        fillers = (texts._replace(contents=(filler,) * len(texts.contents)) for filler in ("a", "0"))
        one, other = (self._tokens(filled, options)[::-1] for filled in fillers)
        common = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in common][::-1]


def chat_renderer(encoder: PromptEncoder, prompts: Prompts) -> Render:
    """With the model's chat template, to which the prompt is a system message."""

    def render(texts: Texts, variables: Json) -> str:
        roles = PAIR_ROLES if len(texts.contents) == 2 else ("user",)
        turns = [("system", texts.prompt)] if texts.prompt else []
        turns += zip(roles, texts.contents, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if prompts.parts else text}
            for role, text in turns
        ]
        variables = {"add_generation_prompt": False} | prompts.variables | variables
        return encoder.template.render(messages, [], variables, None)

    return render


def qwen3_renderer(tokenizer: Tokenizer) -> Render:
    """The prompt on which Qwen3-Reranker was trained."""
    start = tokenizer.control.seal(_QWEN3_START)
    end = tokenizer.control.seal(_QWEN3_END)

    def render(texts: Texts, variables: Json) -> str:
        if unknown := variables.keys() - {"instruction"}:
            raise RequestError(f"The model's prompt has no variable {min(unknown)!r:.40}.", "chat_template_kwargs")
        instruction = variables.get("instruction") or texts.prompt or _QWEN3_INSTRUCTION
        query, document = texts.contents
        return f"{start}<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}{end}"

    return render


def renders_pairs(render: Render) -> bool:
    """A template for ordinary chats drops the roles that it does not know, or refuses them."""
    pairs = ("one", "two"), ("other", "two"), ("one", "other")
    try:
        return len({render(Texts("", pair), {}) for pair in pairs}) == len(pairs)
    except RequestError:
        return False


def _frame(tokenizer: Tokenizer, texts: int) -> list[list[int]]:
    """The special tokens before each of so many texts, and after the last."""
    sample = tokenizer.core.encode("a", "a" if texts == 2 else None)
    frame: list[list[int]] = [[] for _ in range(texts + 1)]
    passed = 0
    for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
        if text is None:
            frame[passed].append(token)
        else:
            passed = text + 1
    return frame


def _room_for_text(most_tokens: int, fixed: int) -> int:
    if most_tokens <= fixed:
        message = f"truncate_prompt_tokens leaves no room for text beside the {fixed} tokens of the model's format."
        raise RequestError(message, "truncate_prompt_tokens")
    return most_tokens - fixed


def _longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each of one or two texts may keep. The shorter keeps up to half of the room."""
    if len(lengths) == 1:
        return [room]
    short = min(*lengths, room // 2)
    return [room - short, short] if lengths[0] > lengths[1] else [short, room - short]
