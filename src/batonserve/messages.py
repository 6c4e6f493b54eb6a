"""What ingresses and workers tell each other. Messages are msgpack, checked against these types; none is pickled.

    ingress ── Resume, Cancel ──▶ decode worker ── Prefill, Release ──▶ prefill worker
            ◀─ Outputs, Refused ─               ◀─ Offer, Released, Refused ─
"""

from typing import Literal

import msgspec

from batonserve.sampling_params import SamplingParams

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]


class Record(msgspec.Struct):
    """A request's whole state. Any worker can go on from it, and gives the tokens that any other would."""

    tokens: list[int]
    """The prompt, then what has been generated."""
    prompt_length: int
    params: SamplingParams
    """With `seed` and `max_tokens` set."""
    stop_tokens: tuple[int, ...] = ()


class Output(msgspec.Struct, array_like=True, gc=False):
    """One generated token."""

    attempt: str
    token: int
    finish: FinishReason | None = None
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None


class PoolLayout(msgspec.Struct, frozen=True):
    """A KV pool is `layers` runs of `blocks` blocks."""

    layers: int
    blocks: int
    block_bytes: int

    @property
    def nbytes(self) -> int:
        return self.layers * self.blocks * self.block_bytes


class PoolDescriptor(msgspec.Struct, frozen=True):
    """What a peer needs to read a pool."""

    transport: str
    handle: bytes
    layout: PoolLayout


class _Message(msgspec.Struct, tag=True):
    pass


class Resume(_Message):
    """Generate the rest of a request. A new request is one that has no generated tokens yet."""

    attempt: str
    record: Record
    prefill: str | None = None
    """The address of a worker that may compute the known tokens' KV."""


class Cancel(_Message):
    attempt: str


class Outputs(_Message):
    """One engine step's tokens for one ingress."""

    outputs: list[Output]


class Refused(_Message):
    attempt: str
    reason: str


class Prefill(_Message):
    """Compute these tokens' KV, and keep it under a lease."""

    attempt: str
    tokens: list[int]
    fingerprint: dict[str, str]


class Offer(_Message):
    attempt: str
    pool: PoolDescriptor
    blocks: list[int]


class Release(_Message):
    """The read has ended, or will never start."""

    attempt: str


class Released(_Message):
    attempt: str
    held: bool
    """Whether the blocks stayed pinned from the offer to the release. If not, what was read is worthless."""


Message = Resume | Cancel | Outputs | Refused | Prefill | Offer | Release | Released

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode


class WorkerReport(msgspec.Struct, kw_only=True):
    """What a worker publishes in the registry."""

    id: str
    role: Role
    state: Literal["ready"] = "ready"
    host: str
    pid: int
    address: str
    model_fingerprint: str
    numerics_fingerprint: str
    exact: bool
    """Whether prefill and decode gave the same bits in the worker's start-up probe."""
    token_ms: float
    load_score: float
    running: int
    waiting: int
    blocks_total: int
    blocks_held: int
    prefill_tokens: int
    generated_tokens: int
    kv_bytes_received: int
