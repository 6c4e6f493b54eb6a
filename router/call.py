"""The HTTP request that is being served, for the code that needs its tenant, a seed, an id or the time.

The last three follow from the call's nonce and its start. A stream's event ids carry both, so a request that continues
the stream makes the same reply again.
"""

import contextlib
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar

from batonserve.router.tenant import Tenant

NONCE_BYTES = 12


class Call:
    def __init__(self, tenant: Tenant, nonce: bytes | None = None, began: int | None = None) -> None:
        self.tenant = tenant
        self.nonce = nonce or secrets.token_bytes(NONCE_BYTES)
        self.began = int(time.time()) if began is None else began
        """Unix time."""
        self.sent = hashlib.sha256(self.nonce + tenant.secret)
        """Of the tenant, the path and the body. So a chosen nonce gives no id of another request's reply."""
        self.records = hashlib.sha256()
        """Of what the server has made of those, but for a grammar, which has many spellings."""
        self.arrived = time.monotonic()
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.outcomes: set[str] = set()
        """How its answers have ended. This and the counts are for the access log."""
        self._drawn = Counter[str]()

    def new_hex(self, kind: str, size: int = 12) -> str:
        """So many bytes that look random. Each kind is a sequence of its own."""
        self._drawn[kind] += 1
        digest = self.sent.copy()
        digest.update(f"\0{kind} {self._drawn[kind]}".encode())
        return digest.digest()[:size].hex()


_CURRENT = ContextVar[Call]("call")


def current_call() -> Call:
    """Outside of any, as in `LLM`, a new one."""
    return _CURRENT.get(None) or Call(Tenant())


@contextlib.contextmanager
def serving(call: Call) -> Iterator[None]:
    token = _CURRENT.set(call)
    try:
        yield
    finally:
        _CURRENT.reset(token)
