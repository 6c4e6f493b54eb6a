"""What a pooling model makes of its last hidden states: an embedding, or a reranker's score."""

import enum
from dataclasses import dataclass, field

from batonserve.models.config_json import Json


class Mode(enum.Enum):
    """How a text's hidden states become one vector. The values are sentence-transformers' names."""

    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    """Each token counts as much as its position, from 1."""
    LAST = "lasttoken"


@dataclass(frozen=True, kw_only=True)
class Prompts:
    """What surrounds a client's text."""

    named: dict[str, str] = field(default_factory=dict)
    """Each goes before the text, or into a chat as its system message."""
    default: str | None = None
    """One of their names."""
    chat: bool = False
    """Whether the text goes through the chat template."""
    parts: bool = False
    """Whether that reads a message's content as a list of parts."""
    variables: Json = field(default_factory=dict)
    """For the template."""


@dataclass(frozen=True, kw_only=True)
class Embedder:
    modes: tuple[Mode, ...] = (Mode.LAST,)
    """Their vectors are joined, in this order."""
    include_prompt: bool = True
    normalize: bool = True
    dimensions: int | None = None
    """To which vectors are cut, where a request does not say."""
    prompts: Prompts = field(default_factory=Prompts)


@dataclass(frozen=True, kw_only=True)
class Reranker:
    """It scores a query and a document together, from the hidden state of their last token."""

    true_token: int | None = None
    """The score is this token's logit. Without one, the checkpoint has a `score` head."""
    false_token: int | None = None
    """Its logit is subtracted."""
    pad_token: int | None = None
    """transformers' `score` head reads the last token that is not this one."""
    sigmoid: bool = True
    qwen3_prompt: bool = False
    """Whether it was trained on Qwen3-Reranker's prompt, which the first of those checkpoints do not carry."""
    prompts: Prompts = field(default_factory=Prompts)

    @property
    def modes(self) -> tuple[Mode, ...]:
        return (Mode.LAST,)


Pooling = Embedder | Reranker
