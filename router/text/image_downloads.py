"""Fetches images from the hosts that the operator lists, and from no others."""

import asyncio
from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from batonserve.errors import RequestError

SECONDS = 10.0
"""For all of a request's images together."""
MAX_REDIRECTS = 3
MAX_URL_LENGTH = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "accept-encoding": "identity"}


def refusal(number: int, reason: str) -> RequestError:
    return RequestError(f"Image {number + 1} {reason}.", "messages")


async def download(urls: dict[int, str], hosts: Collection[str], count: Callable[[int, int], None]) -> dict[int, bytes]:
    """Images by number. `count` is told each one's size as it grows, and raises if that is too much."""
    checked = {number: _allowed(number, url, hosts) for number, url in urls.items()}
    jar, endless = aiohttp.DummyCookieJar(), aiohttp.ClientTimeout()
    session = aiohttp.ClientSession(
        headers=_HEADERS, cookie_jar=jar, timeout=endless, trust_env=False, auto_decompress=False
    )
    async with session:
        tasks = {n: asyncio.create_task(_get(session, n, url, hosts, count)) for n, url in checked.items()}
        try:
            return dict(zip(tasks, await asyncio.gather(*tasks.values()), strict=True))
        finally:
            for task in tasks.values():
                task.cancel()


def _allowed(number: int, text: str, hosts: Collection[str], base: URL | None = None) -> URL:
    """The client is given this very object, so that it cannot read the text in another way."""
    if not hosts:
        raise refusal(number, "is not a data URL, and this server has no --allowed-media-domains to fetch from")
    if len(text) > MAX_URL_LENGTH:
        raise refusal(number, f"has a URL of more than {MAX_URL_LENGTH} characters")
    try:
        url = base.join(URL(text)) if base else URL(text)
        host, port = url.raw_host or "", url.port
    except (ValueError, IndexError):
        raise refusal(number, "has a URL that is not valid") from None
    how = "is redirected to" if base else "has"
    if url.scheme not in ("http", "https"):
        raise refusal(number, f"{how} a URL that is neither http nor https")
    if url.user is not None or url.password is not None:
        raise refusal(number, f"{how} a URL with a user or password")
    host = f"[{host}]" if ":" in host else host
    if f"{host}:{port}" not in hosts and not (host in hosts and url.is_default_port()):
        raise refusal(number, f"{how} a URL on {host:.100}:{port}, which is not in --allowed-media-domains")
    return url


async def _get(
    session: aiohttp.ClientSession, number: int, url: URL, hosts: Collection[str], count: Callable[[int, int], None]
) -> bytes:
    try:
        async with asyncio.timeout(SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status in _REDIRECTS and "location" in reply.headers:
                        url = _allowed(number, reply.headers["location"], hosts, url)
                        continue
                    if reply.status != 200:
                        raise refusal(number, f"could not be fetched: its host answered {reply.status}")
                    file, announced = bytearray(), reply.content_length or 0
                    count(number, announced)
                    async for chunk in reply.content.iter_any():
                        file += chunk
                        count(number, max(len(file), announced))
                    return bytes(file)
    except RequestError:
        raise
    except TimeoutError:
        raise refusal(number, f"did not arrive within {SECONDS:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # Only its kind: the text may tell of the network behind the server.
        raise refusal(number, f"could not be fetched: {type(error).__name__}") from None
    raise refusal(number, f"is redirected more than {MAX_REDIRECTS} times")
