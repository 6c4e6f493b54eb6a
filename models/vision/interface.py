"""What the ingress and the engine ask of a model that sees."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels
    from batonserve.models.loading.weights import Weights


class Encoder(ABC):
    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Read the weights, in the same order at every call."""

    @abstractmethod
    def warm_up(self) -> None:
        """Make every kernel compile."""

    @abstractmethod
    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Returns [image tokens, `Vision.levels`, hidden] on the host, in the model's type and the residual's units.

        It yields whenever it has held the engine's thread for a while. Only one may be under way.
        """


@dataclass(frozen=True)
class Layout:
    """How one image is written in a prompt."""

    text: str
    tokens: int
    """How often the text has the image token."""
    grid: tuple[int, int] = (0, 0)


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """Its fields enter the model's fingerprint."""

    token: int
    """The token whose embedding an image's features replace."""
    obstacle: str | None = field(default=None, compare=False)
    """Why images cannot be prepared as the model expects them, if so. That bars no text."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """What a chat template may write for an image, other than that token."""
    other_stems: ClassVar[dict[str, str]] = {}
    """Publishers and transformers' releases name a tower's modules apart. Each name, and the one that is read."""
    plain_text_chats: ClassVar[bool] = False
    """Whether a chat without images is written as for a text model, and not as the model's processor would."""

    @property
    def levels(self) -> int:
        """The features of one token. The first is its embedding, and the others are added after the first layers."""
        return 1

    @property
    def bidirectional_tokens(self) -> int:
        """An image's tokens, if they all attend to each other. 0 where attention is causal in images too."""
        return 0

    @abstractmethod
    def layout(self, width: int, height: int, token: str) -> Layout:
        """Of an upright image of this size. `token` is the image token's spelling. May raise `PictureError`."""

    @abstractmethod
    def pixels(self, file: bytes) -> np.ndarray:
        """The encoder's input. Any thread may call this."""

    @abstractmethod
    def encoder(self, kernels: Kernels) -> Encoder: ...
