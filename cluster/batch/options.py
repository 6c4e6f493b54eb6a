"""What a user chooses for a batch, beside its server."""

import datetime
from dataclasses import dataclass

LOW_PRIORITY = 1000
RETRY_SECONDS = 600


@dataclass(frozen=True)
class BatchOptions:
    seed: int = 0
    date: datetime.date | None = None
    priority: int = LOW_PRIORITY
    retry_seconds: float = RETRY_SECONDS
    reorder: bool = True
    prompt_tokens_details: bool = False
    allow_changes: bool = False
