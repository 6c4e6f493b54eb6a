"""Whoever has one API key: what sets their work apart, what they have used, and whether they may use more.

Limits hold for the whole cluster. Each ingress counts its own part, and learns the others' from their reports.
"""

import hmac
import math
import secrets
from collections.abc import Mapping, Sequence

import msgspec

from batonserve.api_keys import ApiKey
from batonserve.errors import RequestError
from batonserve.messages import Owner, Record
from batonserve.router.registry.ingress_report import Usage


class _Bucket:
    """It holds a minute's worth, and refills evenly."""

    def __init__(self) -> None:
        self._spent = 0.0
        self._time = -math.inf

    def spend(self, amount: int, per_minute: int | None, now: float) -> None:
        self._spent = max(self._spent - (now - self._time) * per_minute / 60, 0) + amount if per_minute else 0.0
        self._time = now

    def seconds_until_free(self, per_minute: int | None) -> float:
        return max(self._spent + 1 - per_minute, 0) * 60 / per_minute if per_minute else 0.0


class Tenant:
    def __init__(self, key: ApiKey | None = None, secret: bytes = b"") -> None:
        """Without a `key`, it is everyone on an open server, or the admin."""
        self.key = key
        self.secret = secret
        """Its caches, stored responses and aborts are named by this."""
        self.usage = Usage()
        """On this ingress."""
        self._requests = _Bucket()
        self._tokens = _Bucket()
        self._counted: dict[str, tuple[int, int]] = {}  # each ingress's requests and tokens that the buckets have had
        self.open_elsewhere = 0
        self.is_alone = True
        """Whether the server has no other API key."""

    @property
    def name(self) -> str:
        return self.key.name if self.key else ""

    def hear(self, others: Mapping[str, Usage], known: Sequence[str], now: float) -> None:
        """Of the ingresses that have served it. What those not yet `known` have used lies in the past."""
        self.open_elsewhere = sum(usage.open for usage in others.values())
        for ingress, usage in others.items():
            if ingress not in known:
                self._counted[ingress] = usage.requests, usage.tokens
            self._count(ingress, usage, now)
        self._counted = {ingress: counts for ingress, counts in self._counted.items() if ingress in ("", *others)}
        self._count("", self.usage, now)

    def check_request(self, now: float) -> None:
        """Before its body is read."""
        if not self.key:
            return
        most = self.key.max_concurrency
        if most and self.usage.open + self.open_elsewhere >= most:
            raise self._refusal(f"{most} requests at once", 1)
        self._check_tokens(now)
        if wait := self._requests.seconds_until_free(self.key.requests_per_minute):
            raise self._refusal(f"{self.key.requests_per_minute} requests a minute", wait)

    def admit(self, records: Sequence[Record], now: float) -> None:
        """Count a request's prompts, and make its records this tenant's. Those that came together are checked here."""
        self._check_tokens(now)
        self.usage.prompt_tokens += sum(record.prompt_length for record in records if not record.choice)
        request = secrets.token_hex(6) if len(records) > 1 else ""
        owner = Owner(self.name, self.key.weight if self.key else 1.0, request, self.is_alone)
        for record in records:
            record.owner = owner
            if self.key:
                salt = self.private(record.params.cache_salt or "")
                record.params = msgspec.structs.replace(record.params, cache_salt=salt)

    def private(self, name: str) -> str:
        """A name that no other tenant can give."""
        return hmac.new(self.secret, name.encode(), "sha256").hexdigest()[:32]

    def _check_tokens(self, now: float) -> None:
        self._count("", self.usage, now)
        if self.key and (wait := self._tokens.seconds_until_free(self.key.tokens_per_minute)):
            raise self._refusal(f"{self.key.tokens_per_minute} tokens a minute", wait)

    def _count(self, ingress: str, usage: Usage, now: float) -> None:
        if self.key:
            requests, tokens = self._counted.get(ingress, (0, 0))
            self._requests.spend(usage.requests - requests, self.key.requests_per_minute, now)
            self._tokens.spend(usage.tokens - tokens, self.key.tokens_per_minute, now)
            self._counted[ingress] = usage.requests, usage.tokens

    def _refusal(self, limit: str, seconds: float) -> RequestError:
        self.usage.refused += 1
        wait = math.ceil(seconds)
        message = f"The API key {self.name!r} has reached its limit of {limit}. Try again in {wait} s."
        return RequestError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
