"""Sends streamed completions to any OpenAI-compatible server, and notes when each chunk comes."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from batonserve.bench.workloads.traces import Arrival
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
    prompt_tokens: int = 0
    cached_tokens: int = 0
    status: int | None = None
    """Of the last try, if that was answered."""
    last_event_id: str | None = None


class Piece(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: Any = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int = 0
    prompt_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[Piece] = []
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
        histories: dict[int, Any] = {}
        speaking: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        clients = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()
        start = time.perf_counter()

        async def post(arrival: Arrival, body: bytes, answer: list[Piece] | None = None) -> Timing:
            timing = Timing(time.perf_counter() - start if concurrency else arrival.seconds)
            await post_stream(session, base, body, timing, start, answer)
            return timing

        async def turn(arrival: Arrival, said: Any, number: int) -> Timing:
            answer: list[Piece] = []
            async with speaking[number]:
                prompt = histories.get(number, said[:0]) + said
                body = common | {"prompt": prompt, "max_tokens": arrival.output, "return_token_ids": True}
                timing = await post(arrival, msgspec.json.encode(body), answer)
                for piece in answer:
                    prompt += (piece.text or "") if isinstance(prompt, str) else (piece.token_ids or [])
                histories[number] = prompt
                return timing

        async def request(arrival: Arrival, prompt: Any, body: bytes) -> Timing:
            await asyncio.sleep(0 if concurrency else start + arrival.seconds - time.perf_counter())
            async with clients:
                number = arrival.conversation
                return await (post(arrival, body) if number is None else turn(arrival, prompt, number))

        return await asyncio.gather(*map(request, arrivals, prompts, bodies))


async def post_stream(
    session: aiohttp.ClientSession, base: str, body: bytes, timing: Timing, start: float, answer: list[Piece] | None
) -> None:
    """Fills in `timing`, and `answer` if there is one. Called again with those, it continues the stream."""
    headers = {"last-event-id": timing.last_event_id} if timing.last_event_id else None
    timing.status = None
    try:
        async with session.post(f"{base}/v1/completions", data=body, headers=headers) as response:
            timing.status = response.status
            timing.error = await _follow(response, timing, start, answer)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError) as error:
        timing.error = f"{type(error).__name__}: {error}"


async def _model(session: aiohttp.ClientSession, base: str, given: str | None) -> str:
    try:
        async with session.get(f"{base}/v1/models", raise_for_status=not given) as response:
            return given or str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise BatonError(f"No OpenAI-compatible server lists a model at {base}: {error}") from None


async def _follow(
    response: aiohttp.ClientResponse, timing: Timing, start: float, answer: list[Piece] | None
) -> str | None:
    """Read a stream to its end, and say what went wrong, if anything."""
    if response.status != 200:
        return f"HTTP {response.status}: {(await response.text(errors='replace'))[:200]}"
    event_id = None
    async for line in response.content:
        if line.startswith(b"id:"):
            event_id = line[3:].strip().decode()
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            timing.tokens = timing.tokens or len(timing.chunks)
            return None if timing.chunks else "the stream had no tokens"
        chunk = _read_chunk(line[5:])
        if chunk.error:
            return str(chunk.error)[:200]
        timing.last_event_id = event_id
        if chunk.choices:
            timing.chunks.append(time.perf_counter() - start)
        if answer is not None:
            answer += chunk.choices
        if usage := chunk.usage:
            timing.tokens, timing.prompt_tokens = usage.completion_tokens, usage.prompt_tokens
            timing.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
    return "the stream ended without [DONE]"
