"""An ingress's tenants, by their API keys. It follows the file of keys while it runs."""

import asyncio
import hashlib
import logging
from collections import defaultdict

from batonserve.api_keys import ApiKey, keys_of_flags, parse_keys, read_keys_file
from batonserve.errors import BatonError
from batonserve.router.registry.ingress_report import IngressReport, Usage
from batonserve.router.tenant import Tenant
from batonserve.settings import Settings

POLL_SECONDS = 0.5
_log = logging.getLogger(__name__)


class Tenants:
    def __init__(self, settings: Settings, report: IngressReport) -> None:
        self.need_keys = bool(settings.api_key or settings.api_keys_file)
        self.anyone = Tenant()
        self.admin = Tenant()
        self._settings = settings
        self._report = report
        self._of_flags = [Tenant(key, _slow_hash(key)) for key in keys_of_flags(settings)]
        self._of_file: dict[str, Tenant] = {}  # also those that were removed, whose requests may go on
        self._by_digest: dict[bytes, Tenant] = {}
        self._known_ingresses: list[str] = []
        self._text = read_keys_file(settings.api_keys_file) if settings.api_keys_file else None
        self._use([] if self._text is None else parse_keys(self._text, settings))

    def __len__(self) -> int:
        return len(self._by_digest)

    def find(self, key: bytes) -> Tenant | None:
        """By its hash, so that the time which this takes tells nothing of a key."""
        tenant = self._by_digest.get(hashlib.sha256(key.strip()).digest())
        if tenant is not None:
            self._report.usage[tenant.name] = tenant.usage
        return tenant

    def hear(self, others: list[IngressReport], now: float) -> None:
        """Take in the other ingresses' latest reports."""
        by_name = defaultdict[str, dict[str, Usage]](dict)
        for report in others:
            for name, usage in report.usage.items():
                by_name[name][report.id] = usage
        for tenant in self._by_digest.values():
            if tenant.name in by_name or tenant.open_elsewhere:
                tenant.hear(by_name[tenant.name], self._known_ingresses, now)
        self._known_ingresses = [report.id for report in others]

    async def follow_file(self, path: str) -> None:
        """A text counts once it has been read twice, since the file may be half written. After a bad one, keys stay."""
        last = self._text
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                text = await self._read(path)
                is_steady = text == last
                last = text
                if is_steady and text != self._text:
                    self._text = text
                    self._use(await asyncio.to_thread(parse_keys, text, self._settings))
                    _log.info("%d API keys are now valid", len(self))
                    self._report.problem = ""
            except BatonError as error:
                problem = f"{error} The earlier keys stay valid."
                if problem != self._report.problem:
                    _log.error("%s", problem)
                self._report.problem = problem

    async def _read(self, path: str) -> bytes:
        try:
            return await asyncio.to_thread(read_keys_file, path)
        except BatonError:
            self._text = None  # so that it is taken in again when it is back
            raise

    def _use(self, keys: list[ApiKey]) -> None:
        """A name keeps its caches, responses and usage when its key changes."""
        for key in keys:
            if key.name not in self._of_file:
                self._of_file[key.name] = Tenant(key, hashlib.sha256(key.name.encode()).digest())
            self._of_file[key.name].key = key
        tenants = [*self._of_flags, *(self._of_file[key.name] for key in keys)]
        for tenant in tenants:
            tenant.is_alone = len(tenants) == 1
        self._by_digest = {_digest(tenant.key): tenant for tenant in tenants if tenant.key}


def _digest(key: ApiKey) -> bytes:
    return hashlib.sha256(key.key.get_secret_value().encode()).digest()


def _slow_hash(key: ApiKey) -> bytes:
    """Whoever reads the registry has names that were made with it, against which to try keys."""
    return hashlib.pbkdf2_hmac("sha256", key.key.get_secret_value().encode(), b"baton responses 1", 100_000)
