"""Keeps the answers of two models, or of two settings of one, out of one output.

The system fingerprint covers the weights and the numerics, but not a chat template, an adapter or a sampling default.
Since answers are exact, those show when a finished line is asked again. Such a line is a *witness*.
"""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from batonserve.cluster.batch.answers import Answerer
from batonserve.cluster.batch.bodies import forget_cache_hits
from batonserve.cluster.batch.index import Index
from batonserve.cluster.batch.input_file import RequestLine
from batonserve.cluster.batch.output_file import OutputFile
from batonserve.cluster.batch.results import Result
from batonserve.errors import BatonError
from batonserve.given_settings import as_flag
from batonserve.router.text.request_body import Json

MOST_KINDS = 256
SETTINGS_VERSION = 1


class Witnesses:
    """The first and the last line of each kind to have been answered."""

    def __init__(self) -> None:
        self._by_kind: dict[str, tuple[int, int]] = {}

    def note(self, number: int, line: RequestLine) -> None:
        if line.kind in self._by_kind or len(self._by_kind) < MOST_KINDS:
            first, _ = self._by_kind.get(line.kind, (number, number))
            self._by_kind[line.kind] = first, number

    def numbers(self) -> list[int]:
        return sorted({number for pair in self._by_kind.values() for number in pair})


class _StoredSettings(msgspec.Struct):
    version: int
    digests: dict[str, str] = {}


class Consistency:
    def __init__(self, index: Index, output: OutputFile, allow_changes: bool, say: Callable[[str], None]) -> None:
        self.witnesses = Witnesses()
        self._index = index
        self._output = output
        self._allow_changes = allow_changes
        self._say = say
        self._fingerprint: str | None = None
        self._has_warned = False

    def check_settings(self, settings: Json) -> None:
        """Against those of the last local run, if that has left an answer."""
        earlier = _read_digests(self._output.settings_path) if self.witnesses.numbers() else {}
        changed = [name for name in earlier.keys() & settings.keys() if earlier[name] != _digest(settings[name])]
        if changed:
            self._object(f"The batch began with another {' and '.join(map(as_flag, sorted(changed)))}.")

    def store_settings(self, settings: Json) -> None:
        """Once they have passed every check."""
        if settings:
            digests = {name: _digest(value) for name, value in settings.items()}
            self._output.store_settings(msgspec.json.encode(_StoredSettings(SETTINGS_VERSION, digests)))

    async def check_witnesses(self, answerer: Answerer, concurrency: int) -> None:
        waiting = iter(self.witnesses.numbers())

        async def take_turns() -> None:
            for number in waiting:
                await self._check_witness(number, answerer)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, 2 * MOST_KINDS)):
                group.create_task(take_turns())

    def check_fingerprint(self, reply: Json) -> None:
        fingerprint = reply.get("system_fingerprint")
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint not in (None, self._fingerprint):
            self._object(
                f"The batch began with the system_fingerprint {self._fingerprint}, and the server now has "
                f"{fingerprint}: other weights, types or numerics."
            )

    async def _check_witness(self, number: int, answerer: Answerer) -> None:
        line = self._index.line(number)
        span = self._index.result(number)
        assert isinstance(line, RequestLine) and span, "a witness has been answered"
        response = msgspec.json.decode(self._output.read(span), type=Result).response
        saved = msgspec.json.decode(response.body, type=Json) if response else {}
        self.check_fingerprint(saved)
        if saved.get("store") or saved.get("previous_response_id"):  # it depends on the server's store too
            return
        status, reply = await answerer.ask(line)
        if status != 200:
            return self._object(f"Line {number} had an answer, and now gets an error: {reply['error']['message']}")
        self.check_fingerprint(reply)
        forget_cache_hits(saved)
        forget_cache_hits(reply)
        if differing := [name for name in saved if saved[name] != reply.get(name)]:
            self._object(
                f"Line {number} was asked again as a check, and its reply now differs in {', '.join(differing)}. "
                "So the model's name, an adapter, the chat template or a setting has changed."
            )

    def _object(self, cause: str) -> None:
        if not self._allow_changes:
            cure = f"Restore what it began with, delete {self._output.path} to begin again, or give --allow-changes."
            raise BatonError(f"{cause} {cure}")
        if not self._has_warned:
            self._has_warned = True
            self._say(f"{cause} The output will have the answers of both.")


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _read_digests(path: Path) -> dict[str, str]:
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_StoredSettings)
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise BatonError(f"{path} is damaged: {error}. Delete it to resume without its check.") from None
    if stored.version != SETTINGS_VERSION:
        raise BatonError(f"{path} has version {stored.version}, and this release reads version {SETTINGS_VERSION}.")
    return stored.digests
