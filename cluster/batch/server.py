"""What a batch needs of the server that answers it, whether that is a cluster or this process."""

from dataclasses import dataclass
from typing import Protocol

from batonserve.router.text.request_body import Json


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    retry_after: float = 0


class Server(Protocol):
    model: str
    """For the lines that name none."""
    names: tuple[str, ...]
    """Of the model and its adapters, at the start."""
    concurrency: int
    """The requests that keep it busy."""
    settings: Json
    """Those that can change an answer, as far as they are known."""
    has_live_adapters: bool
    """Whether an operator could replace one while the batch runs, which no reply would show."""

    async def send(self, method: str, path: str, body: bytes) -> Reply:
        """Raises ConnectionError if no whole reply comes."""
