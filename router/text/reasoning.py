"""The state in which a prompt leaves a model's reasoning: not begun, open, or closed."""

from batonserve.router.text.output_formats import THINK_END, THINK_START, ReasoningFormat
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.thinking import Thinking


def initial_thinking(
    tokenizer: Tokenizer, form: ReasoningFormat, prompt: list[int], begun: str | None
) -> Thinking | None:
    """None if the answer has no reasoning. `begun` is the text from which the answer goes on, if that is known.

    The template, or a message that is continued, may have opened the reasoning or closed it.
    """
    start = tokenizer.core.token_to_id(THINK_START)
    end = tokenizer.core.token_to_id(THINK_END)
    assert end is not None, "a tokenizer without it is refused at the start"
    marker = _last_marker(tokenizer, form, prompt, begun, (start, end))
    if marker is None:
        return None if begun and begun.strip() else Thinking(start, end, form.first)
    return None if marker == end else Thinking(start, end, "reasoning")


def _last_marker(
    tokenizer: Tokenizer, form: ReasoningFormat, prompt: list[int], begun: str | None, markers: tuple[int | None, int]
) -> int | None:
    """Of the answer's own turn. An earlier turn's has a special token after it, or more text than the answer has."""
    for place in reversed(range(len(prompt))):
        if prompt[place] in markers:
            break
        if prompt[place] in tokenizer.special_ids:
            return None
    else:
        return None
    if begun is not None and _visible(tokenizer.decode(prompt[place + 1 :]), form) > _visible(begun, form):
        return None
    return prompt[place]


def _visible(text: str, form: ReasoningFormat) -> int:
    """Its length, without the markup and white space that a template may add at its ends."""
    for tag in form.dropped:
        text = text.replace(tag, "")
    return len(text.strip())
