"""Sends streamed completions to any OpenAI-compatible server, and notes when each chunk comes."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from batonserve.bench.traces import Arrival
from batonserve.errors import BatonError


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None
    schema: dict[str, Any] | None = None
    """A JSON schema that every answer must follow."""
    timeout: float = 600.0
    """Seconds of silence after which a request has failed."""


@dataclass
class Timing:
    """Times are seconds from the start of the load."""

    sent: float
    chunks: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode


async def send_load(
    target: Target, arrivals: list[Arrival], prompts: list[Any], concurrency: int | None
) -> list[Timing]:
    """With `concurrency`, that many clients each send their next request when the last ends. Without it, each request
    is sent at its time, and is timed from then, however late the sender is.
    """
    base = target.url.rstrip("/").removesuffix("/v1")
    headers = {"content-type": "application/json"} | (
        {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    )
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=target.timeout)
    async with aiohttp.ClientSession(
        headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        common = {"model": await _model(session, base, target.model), "temperature": 0, "ignore_eos": True}
        common |= {"stream": True, "stream_options": {"include_usage": True}}
        if target.schema is not None:
            common["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": target.schema},
            }
        pairs = zip(arrivals, prompts, strict=True)
        bodies = [msgspec.json.encode(common | {"prompt": prompt, "max_tokens": a.output}) for a, prompt in pairs]
        clients = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()
        start = time.perf_counter()

        async def request(arrival: Arrival, body: bytes) -> Timing:
            await asyncio.sleep(0 if concurrency else start + arrival.seconds - time.perf_counter())
            async with clients:
                timing = Timing(time.perf_counter() - start if concurrency else arrival.seconds)
                try:
                    async with session.post(f"{base}/v1/completions", data=body) as response:
                        timing.error = await _follow(response, timing, start)
                except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError) as error:
                    timing.error = f"{type(error).__name__}: {error}"
                return timing

        return await asyncio.gather(*map(request, arrivals, bodies))


async def _model(session: aiohttp.ClientSession, base: str, given: str | None) -> str:
    try:
        async with session.get(f"{base}/v1/models", raise_for_status=not given) as response:
            return given or str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise BatonError(f"No OpenAI-compatible server lists a model at {base}: {error}") from None


async def _follow(response: aiohttp.ClientResponse, timing: Timing, start: float) -> str | None:
    """Read a stream to its end, and say what went wrong, if anything."""
    if response.status != 200:
        return f"HTTP {response.status}: {(await response.text(errors='replace'))[:200]}"
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            timing.tokens = timing.tokens or len(timing.chunks)
            return None if timing.chunks else "the stream had no tokens"
        chunk = _read_chunk(line[5:])
        if chunk.error:
            return str(chunk.error)[:200]
        if chunk.choices:
            timing.chunks.append(time.perf_counter() - start)
        if chunk.usage:
            timing.tokens = chunk.usage.completion_tokens
    return "the stream ended without [DONE]"
