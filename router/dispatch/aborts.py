"""Ends generations by the key that their client gave them, whichever ingress holds them.

An abort stays in its ingress's report until every other ingress has answered it in its own, and only then does the
client hear. So nothing is kept of a finished abort, and none can reach a later generation that has the same key.
"""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import Iterator

from batonserve.router.registry.ingress_report import IngressReport

ANSWER_SECONDS = 5.0
"""How long an abort waits for the other ingresses. A dead one's report lapses sooner."""


class Halt:
    """Cuts short one generation's waits."""

    def __init__(self) -> None:
        self.called = False
        self._wait: asyncio.Timeout | None = None

    def call(self) -> None:
        self.called = True
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    @contextlib.contextmanager
    def cutting(self, wait: asyncio.Timeout) -> Iterator[None]:
        self._wait = wait
        try:
            yield
        finally:
            self._wait = None


class Aborts:
    def __init__(self, report: IngressReport, secret: bytes) -> None:
        self.news = asyncio.Event()
        """Set when the report has something that another ingress waits for."""
        self._report = report
        self._root = hmac.digest(secret, b"baton-genkey 1", "sha256")
        self._halts: dict[Halt, bytes] = {}
        self._outcomes: dict[str, asyncio.Future[bool]] = {}
        self._alone = True

    @contextlib.contextmanager
    def watch(self, key: str) -> Iterator[Halt]:
        halt = Halt()
        self._halts[halt] = self._digest(key)
        try:
            yield halt
        finally:
            del self._halts[halt]

    async def abort(self, key: str) -> bool:
        """Whether a generation is known to have ended. The empty key, which is that of all without one, ends none."""
        if not key:
            return False
        digest = self._digest(key)
        ended = self._end(digest)
        if ended and self._alone:
            return True
        name = secrets.token_hex(8)
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._report.aborts[name] = digest
        self._outcomes[name] = outcome
        self.news.set()
        try:
            await asyncio.wait([outcome], timeout=ANSWER_SECONDS)
            return ended or (outcome.done() and outcome.result())
        finally:
            del self._report.aborts[name]
            del self._outcomes[name]

    def hear(self, others: list[IngressReport]) -> None:
        """Take in the other ingresses' latest reports."""
        self._alone = not others
        self._carry_out(others)
        self._settle(others)

    def _carry_out(self, others: list[IngressReport]) -> None:
        """Each of their aborts once. Its answer stays in our report for as long as it is in theirs."""
        answered = self._report.aborted
        answers = {}
        for other in others:
            for name, digest in other.aborts.items():
                if name in answered:
                    answers[name] = answered[name]
                else:
                    answers[name] = self._end(digest)
                    self.news.set()
        self._report.aborted = answers

    def _settle(self, others: list[IngressReport]) -> None:
        """Those of our aborts that all have answered."""
        for name, outcome in self._outcomes.items():
            if not outcome.done() and all(name in other.aborted for other in others):
                outcome.set_result(any(other.aborted[name] for other in others))

    def _end(self, digest: bytes) -> bool:
        halts = [halt for halt, held in self._halts.items() if held == digest]
        for halt in halts:
            halt.call()
        return bool(halts)

    def _digest(self, key: str) -> bytes:
        """Keyed, because clients' keys are short enough to be guessed from a plain hash."""
        return hmac.digest(self._root, key.encode(), "sha256")[:16]
