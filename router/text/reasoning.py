"""How model families mark their reasoning, and the state in which a prompt leaves it: not begun, open, or closed."""

from dataclasses import dataclass, replace

from batonserve.router.text.tokenizer import Tokenizer
from batonserve.thinking import Section, Thinking

RESPONSE_TAGS = ("<response>", "</response>")


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    """As --reasoning-parser takes it."""
    start: str = "<think>"
    end: str = "</think>"
    first: Section = "undecided"
    """How an answer begins, if the prompt has neither opened nor closed the reasoning."""
    dropped: tuple[str, ...] = ()
    """Markup that is no part of the content."""
    is_text: bool = False
    """Whether the family's tokenizers have no token for the markers."""
    needs_asking: bool = False
    """Whether the model reasons only when its prompt spells out the markers."""

    def thinking(self, tokenizer: Tokenizer) -> Thinking:
        return Thinking(_tokens(tokenizer, self.start), _tokens(tokenizer, self.end), self.first)


THINK = ReasoningFormat("qwen3")
ERNIE = ReasoningFormat("ernie45", dropped=RESPONSE_TAGS)
GEMMA_4 = ReasoningFormat("gemma4", "<|channel>thought", "<channel|>")
HARMONY = ReasoningFormat("openai_gptoss", "<|channel|>analysis<|message|>", "<|end|>")
MISTRAL = ReasoningFormat("mistral", "[THINK]", "[/THINK]")
KIMI_VL = ReasoningFormat("kimi", "◁think▷", "◁/think▷", is_text=True)
GRANITE_32 = ReasoningFormat(
    "granite", "Here is my thought process:", "Here is my response:", is_text=True, needs_asking=True
)
GRANITE_33 = ReasoningFormat("granite", dropped=RESPONSE_TAGS, is_text=True, needs_asking=True)

_OPTIONAL = ("qwen3", "deepseek-v3", "glm45", "glm47", "holo2", "kimi-k2", "mimo", "nemotron-v3", "poolside-v1")
REASONING_FORMATS: dict[str, tuple[ReasoningFormat, ...]] = {
    "gemma4": (GEMMA_4,),
    "granite": (GRANITE_32, GRANITE_33),
    "kimi": (KIMI_VL,),
    "mistral": (MISTRAL,),
    "olmo3": (replace(THINK, is_text=True),),
    "openai-gptoss": (HARMONY,),
    **dict.fromkeys(_OPTIONAL, (THINK,)),
    **dict.fromkeys(("ernie45", "ernie-x1"), (replace(ERNIE, first="reasoning"),)),
    **dict.fromkeys(
        ("deepseek-r1", "minimax-m2", "step3", "ernie-45-vl", "ernie-45-vl-thinking"),
        (replace(THINK, first="reasoning"),),
    ),
}
"""By the names that --reasoning-parser takes. Of several spellings, the first serves unless the model shows another."""


def recognise_reasoning(source: str, answer: str) -> ReasoningFormat | None:
    """From a template's source, and from what it writes for an ordinary `answer`."""
    if HARMONY.start in source:
        return HARMONY
    for form in (GEMMA_4, MISTRAL, KIMI_VL, GRANITE_32):
        if form.end in source:
            return form
    if THINK.start not in source and THINK.end not in source:
        return None
    if "".join(RESPONSE_TAGS) in source and "<|start_of_role|>" in source:
        return GRANITE_33
    return ERNIE if RESPONSE_TAGS[0] in answer else THINK


def initial_thinking(
    tokenizer: Tokenizer, form: ReasoningFormat, prompt: list[int], begun: str | None
) -> Thinking | None:
    """None if the answer has no reasoning. `begun` is the text from which the answer goes on, if that is known.

    The template, or a message that is continued, may have opened the reasoning or closed it.
    """
    if form.needs_asking and form.start not in tokenizer.decode(prompt):
        return None
    thinking = form.thinking(tokenizer)
    marker, after = _last_marker(tokenizer, form, thinking, prompt)
    # An earlier turn's marker has more text after it than the answer has.
    if not marker or (begun is not None and _visible(after, form) > _visible(begun, form)):
        return None if begun and begun.strip() else thinking
    return None if marker == form.end else Thinking(thinking.start, thinking.end, "reasoning")


def _tokens(tokenizer: Tokenizer, marker: str) -> tuple[int, ...]:
    token = tokenizer.core.token_to_id(marker)
    return tuple(tokenizer.encode(marker, add_special_tokens=False)) if token is None else (token,)


def _last_marker(tokenizer: Tokenizer, form: ReasoningFormat, thinking: Thinking, prompt: list[int]) -> tuple[str, str]:
    """The last in the prompt's last turn, and the text after it. A turn begins with a special token."""
    own = {*thinking.start, *thinking.end}
    markers = {thinking.start: form.start, thinking.end: form.end}
    single = {tokens[0]: marker for tokens, marker in markers.items() if len(tokens) == 1}
    place = len(prompt) - 1
    while place >= 0 and prompt[place] not in single:
        if prompt[place] in tokenizer.special_ids and prompt[place] not in own:
            break
        place -= 1
    marker = single.get(prompt[place], "") if place >= 0 else ""
    after = tokenizer.decode(prompt[place + 1 :])
    for spelled in (form.start, form.end):  # text that spells a marker counts only if the marker is no token
        if spelled not in single.values() and spelled in after:
            marker = spelled
            after = after.rpartition(spelled)[2]
    return marker, after


def _visible(text: str, form: ReasoningFormat) -> int:
    """Its length, without the markup and white space that a template may add at its ends."""
    for tag in form.dropped:
        text = text.replace(tag, "")
    return len(text.strip())
