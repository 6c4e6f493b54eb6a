"""A running cluster as a batch's server."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from batonserve.cluster.batch.server import Reply
from batonserve.cluster.cli.client import Client, Refusal
from batonserve.errors import BatonError
from batonserve.router.text.request_body import Json
from batonserve.settings import ANY_MODEL

CONCURRENCY = 256
_CONNECT_SECONDS = 30
_LONGEST_RETRY_AFTER = 600
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class RemoteServer:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, cards: list[Json], most: int) -> None:
        self.model = model
        self.names = tuple(str(card["id"]) for card in cards)
        self.concurrency = most
        self.settings: Json = {}
        self.has_live_adapters = any(card.get("parent") for card in cards)
        self._session = session
        self._url = url

    async def send(self, method: str, path: str, body: bytes) -> Reply:
        try:
            async with self._session.request(method, self._url + path, data=body, allow_redirects=False) as response:
                wait = response.headers.get("retry-after", "")
                seconds = min(float(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0
                return Reply(response.status, await response.read(), seconds)
        except (aiohttp.ClientError, OSError) as error:
            raise ConnectionError(f"No reply came from {self._url}: {error}") from None


@contextlib.asynccontextmanager
async def remote_server(url: str, key: str | None, model: str, concurrency: int | None) -> AsyncIterator[RemoteServer]:
    """A wrong address, key or model is an error at once."""
    client = Client(url, key)
    cards = _model_cards(client, model)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    connector = aiohttp.TCPConnector(limit=0, ssl=client.tls or True, socket_factory=_watched_socket)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        yield RemoteServer(session, client.url, model, cards, concurrency or CONCURRENCY)


def _model_cards(client: Client, model: str) -> list[Json]:
    try:
        cards = client.models()
    except Refusal as refusal:
        if refusal.status == 401:
            raise BatonError(
                f"The cluster at {client.url} needs its API key, as --api-key or $BATON_API_KEY."
            ) from None
        raise
    names = [card["id"] for card in cards]
    if model not in (*ANY_MODEL, *names):
        raise BatonError(f"The cluster at {client.url} does not serve {model!r}. It serves {', '.join(names)}.")
    return cards


def _watched_socket(address: Any) -> socket.socket:
    """A reply at low priority may take any time, so only TCP's keepalive can tell that a host has gone."""
    family, kind, protocol, *_ = address
    watched = socket.socket(family, kind, protocol)
    watched.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        watched.setsockopt(socket.IPPROTO_TCP, option, value)
    return watched
