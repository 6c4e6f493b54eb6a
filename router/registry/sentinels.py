"""Finds a Redis by its sentinels, from a URL like redis+sentinel://:PASSWORD@HOST:26379,OTHER:26379/NAME/DB."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel

SCHEME_ENDING = "+sentinel://"
_PORT = 26379
_PATIENCE_SECONDS = 0.4
"""For each sentinel. The one that answers is asked first from then on."""
_OWN_OPTIONS = {"sentinel_username": "username", "sentinel_password": "password"}


class Sentinels:
    def __init__(self, url: str) -> None:
        """Raises ValueError."""
        scheme, _, rest = url.partition(SCHEME_ENDING)
        rest, _, query = rest.partition("?")
        credentials, at, place = rest.rpartition("@")
        hosts, _, path = place.partition("/")
        name, _, database = path.partition("/")
        addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        if not (name and all(address.hostname for address in addresses)):
            raise ValueError(f"a URL with sentinels is like redis{SCHEME_ENDING}HOST:{_PORT},OTHER:{_PORT}/NAME")
        options = dict(parse_qsl(query))
        own: dict[str, Any] = {
            keyword: options.pop(option) for option, keyword in _OWN_OPTIONS.items() if option in options
        }
        self.primary_url = f"{scheme}://{credentials}{at}primary/{database}?{urlencode(options)}"
        """With everything but the address."""
        tls = {key: value for key, value in parse_url(self.primary_url).items() if key.startswith("ssl_")}
        own |= tls | {"ssl": scheme == "rediss", "socket_timeout": _PATIENCE_SECONDS}
        self._name = unquote(name)
        self._client = Sentinel([(str(each.hostname), each.port or _PORT) for each in addresses], sentinel_kwargs=own)

    async def find_primary(self) -> tuple[str, int]:
        try:
            host, port = await self._client.discover_master(self._name)
        except MasterNotFoundError:  # its message lists every connection's options
            raise MasterNotFoundError(f"no sentinel answers with a working primary named {self._name!r}") from None
        return host, port

    async def aclose(self) -> None:
        for sentinel in self._client.sentinels:
            await sentinel.aclose()
