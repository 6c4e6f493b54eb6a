"""Stored responses, which every ingress finds in the registry.

Each has its whole conversation, so a turn costs one read, and a conversation outlives its earlier responses.
"""

import contextlib
import struct
import zlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from batonserve.errors import RequestError
from batonserve.router.api.responses.ids import is_response_id
from batonserve.router.call import current_call
from batonserve.router.registry.interface import Registry, RegistryError
from batonserve.router.text.request_body import Json
from batonserve.settings import Settings

VERSION = 1
MAX_RESPONSE_BYTES = 2**24
"""Of a response and its conversation as JSON."""
_HEADER = struct.Struct(">BI")
"""The version and the length of the JSON, which follows as zlib's stream."""
OnThread = Callable[[int, Callable[[], Any]], Awaitable[Any]]


@dataclass(frozen=True)
class StoredResponse:
    response: Json
    input_items: list[Json]
    size: int

    @property
    def conversation(self) -> list[Json]:
        """With the answer, whose reasoning need not be there twice."""
        output = self.response["output"]
        return self.input_items + [{k: v for k, v in item.items() if k != "encrypted_content"} for item in output]


class ResponseStore:
    def __init__(self, settings: Settings, registry: Registry, on_thread: OnThread) -> None:
        self.enabled = settings.enable_responses_store
        self._registry = registry
        self._on_thread = on_thread
        self._seconds = settings.responses_store_seconds
        self._mib = settings.responses_store_mib

    async def save(self, response: Json, input_items: list[Json], size: int) -> None:
        """`size` is about that of the items."""
        data = await self._on_thread(size, lambda: _pack(response, input_items))
        with _registry_errors():
            kept = await self._registry.put_response(
                self._name(response["id"]), data, self._seconds, int(self._mib * 2**20)
            )
        if not kept:
            raise _too_large(f"its {len(data)} bytes do not fit in --responses-store-mib, or in Redis's maxmemory")

    async def load(self, response_id: str, param: str | None = None) -> StoredResponse | None:
        """`param` is the field of a body that asks for it. Without one, a path does."""
        self.check_enabled(param)
        if not is_response_id(response_id):
            return None
        with _registry_errors():
            data = await self._registry.get_response(self._name(response_id))
        if data is None:
            return None
        if data[0] != VERSION:
            message = f"{response_id} is stored in format {data[0]}, and this version of Baton reads format {VERSION}."
            raise RequestError(message, param, 409, "unknown_format")
        _, size = _HEADER.unpack_from(data)
        stored: StoredResponse = await self._on_thread(size, lambda: _unpack(data, size))
        return stored

    async def delete(self, response_id: str) -> bool:
        self.check_enabled(None)
        with _registry_errors():
            return is_response_id(response_id) and await self._registry.delete_response(self._name(response_id))

    def check_enabled(self, param: str | None) -> None:
        if not self.enabled:
            message = (
                "This server stores no responses, since Baton keeps no prompts unless it is started with "
                "--enable-responses-store. Send the whole conversation as input, with each item in full."
            )
            raise RequestError(message, param, 400 if param else 404, "responses_store_disabled")

    def not_found(self, noun: str, name: str, param: str | None = None) -> RequestError:
        message = (
            f"The {noun} {name!r:.100} was not found. A response is kept for {self._seconds:g} s and among the latest "
            f"{self._mib:g} MiB, for the API key that made it, unless its store was false."
        )
        return RequestError(message, param, 400 if param else 404, f"{noun.replace(' ', '_')}_not_found")

    def _name(self, response_id: str) -> str:
        """Under another API key the same id has another name, and so is not there."""
        return current_call().tenant.private(response_id)


def _pack(response: Json, input_items: list[Json]) -> bytes:
    text = msgspec.json.encode({"response": response, "input_items": input_items})
    if len(text) > MAX_RESPONSE_BYTES:
        raise _too_large(f"with its conversation it has {len(text)} bytes, and the most is {MAX_RESPONSE_BYTES}")
    return _HEADER.pack(VERSION, len(text)) + zlib.compress(text, 1)


def _unpack(data: bytes, size: int) -> StoredResponse:
    document = msgspec.json.decode(zlib.decompress(memoryview(data)[_HEADER.size :], bufsize=size))
    return StoredResponse(document["response"], document["input_items"], size)


def _too_large(reason: str) -> RequestError:
    return RequestError(f"The response cannot be stored: {reason}. Set store to false.", "store", 400, "too_large")


@contextlib.contextmanager
def _registry_errors() -> Iterator[None]:
    try:
        yield
    except RegistryError as error:
        message = f"The registry, which keeps the stored responses, has failed: {error}. Try again."
        raise RequestError(message, status=503, code="responses_store_unavailable") from None
