"""What ingresses and workers tell each other. Messages are msgpack, checked against these types; none is pickled.

    ingress ── Resume, Cancel, Recall, Stay, Ping, Drain, Assign ──▶ any worker ── Prefill, Release, Spill ──▶ another
            ── Pause, Inspect, Reload, Quarantine, Purge ──────────▶            ◀─ Offer, Released, Refused ─
            ── CheckWeights, ReceiveWeights ───────────────────────▶
            ◀─ Outputs, Ahead, Refused, Recalled, Paused, Shed, Pong, Inspected

Any of them may be lost, late or repeated, and that costs only time.
"""

from typing import Literal

import msgspec

from batonserve.errors import RequestError
from batonserve.sampling_params import LogprobsMode, SamplingParams
from batonserve.step_costs import StepCosts, Work
from batonserve.thinking import Thinking

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, Role] = ("prefill", "decode")
WorkerState = Literal["ready", "loading", "sleeping", "draining", "drained"]
SleepTag = Literal["weights", "kv_cache"]
SLEEP_TAGS: tuple[SleepTag, SleepTag] = ("weights", "kv_cache")
PauseMode = Literal["wait", "abort", "keep"]
"""What becomes of the answers under way: they end as usual, end at once, or go on under the next weights."""
ORIGINAL_WEIGHTS = "original"
"""The version of those that a cluster started with."""
LOST_WEIGHTS = "Every copy of the weights that were pushed is lost"
FinishReason = Literal["stop", "length"]
HANDOFF_STEPS = 3
"""That pass between the end of a prefill and the first token on another worker, since workers act between steps."""


class Image(msgspec.Struct, frozen=True):
    """An image in a prompt. Its features stand in for the model's image token, wherever that is in its span."""

    file: bytes
    digest: bytes
    """The file's SHA-256."""
    start: int
    stop: int
    """The position of its first image token, and the one after its last."""
    grid: tuple[int, int] = (0, 0)
    """Its tokens' rows and columns, for a model whose RoPE knows them."""
    bidirectional: bool = False
    """Its tokens attend to the later ones too. A chunk may start among them, and must not end there."""


class Adapter(msgspec.Struct, frozen=True):
    """A LoRA adapter. A worker reads it when it is first needed, and only if the files still have this digest."""

    folder: str
    """Or NAME@COMMIT on the hub."""
    digest: str


class PoolingTask(msgspec.Struct, frozen=True):
    """Asks for a prompt's embedding or score, and for no token."""

    first: int
    """The first position whose hidden state counts. Those are not cached, so the prefix cache serves only up to it."""


class Owner(msgspec.Struct, frozen=True, array_like=True):
    """Whose share of a worker an answer takes. It decides when the answer is computed, and never what."""

    key: str = ""
    """The API key's name."""
    weight: float = 1.0
    """With 0, it gets only what the others leave."""
    request: str = ""
    """Names a request that has several answers."""
    is_alone: bool = True
    """Whether the server has no other key, whose streams an urgent request would hold up."""


class Record(msgspec.Struct, omit_defaults=True):
    """A request's whole state. Any worker can go on from it, and gives the tokens that any other would."""

    tokens: list[int]
    """The prompt, then what has been generated."""
    prompt_length: int
    params: SamplingParams
    """With `seed` and `max_tokens` set. For `pooling`, only the priority and the salt count."""
    stop_tokens: tuple[int, ...] = ()
    choice: int = 0
    """Which of a prompt's answers this is. Each has noise of its own."""
    banned: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the answer must not complete."""
    grammar: str | None = None
    """For llguidance. It holds from the end of the reasoning."""
    thinking: Thinking | None = None
    scored: bool = False
    """The ingress needs each token's logprob, even if the client does not."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    mu: float | None = None
    """Mirostat's, after the last generated token."""
    pooling: PoolingTask | None = None
    owner: Owner = Owner()
    prediction: tuple[int, ...] = ()
    """What the answer is thought to begin with. A worker checks it as a prompt, and so gives those tokens sooner."""
    uses_cache: bool = True
    """If not, the worker computes all its KV, and keeps none."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    allowed: bytes | None = None
    """A bit for each token that the answer may have, the lowest first, in whole words of 32."""
    trace: tuple[int, ...] = ()
    """The whole answer, if that is given and only to be scored. A worker computes it as a prompt."""


class Failure(msgspec.Struct, frozen=True):
    """Why an answer cannot go on, on any worker."""

    message: str
    code: str
    status: int = 400

    def as_error(self) -> RequestError:
        return RequestError(self.message, status=self.status, code=self.code)


MISPREDICTED = Failure("The next token is not the predicted one.", "mispredicted")
"""This one ends only the attempt. The answer goes on from a record without the prediction."""


class Output(msgspec.Struct, array_like=True, gc=False):
    """One token, generated or scored."""

    attempt: str
    token: int
    finish: FinishReason | None = None
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    rank: int | None = None
    prompt_report: "PromptReport | None" = None
    error: Failure | None = None
    """With it, the token means nothing."""
    position: int = 0
    """A generated token's place among the record's."""
    routes: bytes | None = None
    """The experts of the token before it, a byte for each."""
    mu: float | None = None
    """Mirostat's, after this token."""
    raw_logprob: float | None = None
    """The model's own, where the record's `logprobs_mode` has put another value in `logprob`."""

    @property
    def model_logprob(self) -> float:
        """What decisions go by, so that `logprobs_mode` changes no answer."""
        return (self.logprob or 0.0) if self.raw_logprob is None else self.raw_logprob


class Spent(msgspec.Struct, array_like=True):
    """How the seconds went from a request's arrival at its decode worker until its first token."""

    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0
    """From when the KV was all computed until it was all here."""
    source: str | None = None
    """The worker that the KV came from."""


class PromptPiece(msgspec.Struct, array_like=True, gc=False):
    """What was asked for about a run of the prompt's positions. The last position is in none: it gives the answer."""

    logprobs: bytes
    """Of the token after each, as `engine/sampling/logprobs.py` packs them."""
    routes: bytes


class PromptReport(msgspec.Struct, array_like=True):
    """What comes with an answer's first token."""

    cached_tokens: int
    prompt: list[PromptPiece]
    spent: Spent | None = None
    pieces_ahead: int = 0
    """Of `prompt`, those that were sent before it, each as an `Ahead`."""
    pooled: bytes = b""
    """A `PoolingTask`'s vector or score, in little-endian float32. Its one token means nothing."""


class PoolLayout(msgspec.Struct, frozen=True):
    """A KV pool is `layers` runs of `blocks` blocks."""

    layers: int
    blocks: int
    block_bytes: int

    @property
    def nbytes(self) -> int:
        return self.layers * self.blocks * self.block_bytes


class Grain(msgspec.Struct, frozen=True):
    """How finely a cluster's blocks are cut, so that each rank of any of its parallel groups has whole pieces."""

    planes: int = 1
    slices: int = 1


class PoolDescriptor(msgspec.Struct, frozen=True):
    """What a peer needs to read a pool, besides the secret."""

    name: str
    host: str
    port: int
    layout: PoolLayout
    grain: Grain = Grain()
    others: "tuple[PoolDescriptor, ...]" = ()
    """Those of a parallel group's later ranks."""


class Donor(msgspec.Struct, frozen=True):
    """A worker that is thought to have cached a request's first tokens."""

    address: str
    tokens: int
    attempt: str | None = None
    """In a migration, the attempt there whose KV is taken over."""


class Objectives(msgspec.Struct, frozen=True):
    """How soon a request's tokens should come, in seconds. They decide when it is computed, and never what."""

    first_token: float
    least_first_token: float
    """That of a short prompt."""
    gap: float
    defer: float
    """For how long after its deadline it may give way to requests that can still be on time."""
    used: float = 0.0
    """Of `first_token`, what has passed or is needed elsewhere."""

    def for_source(self) -> "Objectives":
        """A prefill worker must leave time for the rest of the handoff, which takes a few steps."""
        return msgspec.structs.replace(self, used=self.used + min(HANDOFF_STEPS * self.gap, self.first_token / 3))


class _Message(msgspec.Struct, tag=True):
    pass


class Resume(_Message):
    """Generate the rest of a request. A new request is one that has no generated tokens yet."""

    attempt: str
    record: Record
    prefill: str | None = None
    """The address of a worker that may compute the known tokens' KV."""
    donor: Donor | None = None
    weights: str | None = None
    """The model fingerprint that the worker is thought to have. It may have loaded others since."""
    shared: int = 0
    """Leading tokens that some worker has seen, but after which none has a snapshot of the recurrent state."""
    objectives: Objectives | None = None


class Cancel(_Message):
    attempt: str


class Recall(_Message):
    """Give up a request, but only if it still waits for a worker of this role."""

    attempt: str
    queue: Role


class Recalled(_Message):
    attempt: str


class Pause(_Message):
    """Generate no more, for the request is about to migrate. A recurrent state is of use only at the record's end."""

    attempt: str


class Paused(_Message):
    """Its last token has been sent."""

    attempt: str


class Shed(_Message):
    """This worker lacks memory, or is about to miss the gap objective. Move the request, if another has room."""

    attempt: str


class Stay(_Message):
    """None has."""

    attempt: str


class Ping(_Message):
    """Renew these attempts' leases."""

    attempts: list[str]
    jitter: float = 0.0
    """Of the time that the worker's tokens take to leave the ingress."""


class Pong(_Message):
    """Also sent unasked, when a drain begins or the role changes."""

    unknown: list[str]
    """The ping's attempts that the worker does not have."""
    report: "WorkerReport"
    fingerprint: dict[str, str]


class Drain(_Message):
    draining: bool


class Quarantine(_Message):
    """An audit has found this worker's bits wrong. Drop every request, lend no KV, and stay drained."""

    fault: str


class Purge(_Message):
    """Wrong KV may have spread. Drop all KV from before this epoch, and the requests that hold any."""

    epoch: int
    erases_disk: bool = False
    """Only the first telling does, and not that of a worker which has started since."""


class Assign(_Message):
    role: Role


class Inspect(_Message):
    """Say whether the adapter in this folder could be loaded."""

    folder: str
    digest: str | None = None


class Inspected(_Message):
    folder: str
    error: str | None


class WeightsSender(msgspec.Struct, frozen=True):
    """Where a trainer's weights can be read: at the trainer, or at a worker that has a copy."""

    name: str
    host: str
    port: int


class Reload(_Message):
    """Take no more requests, and have these weights, asleep or awake. With no folder or push, they are the start's."""

    serial: int = 0
    folder: str | None = None
    digest: str | None = None
    """The hash that the folder's weights had when they were checked."""
    starts: tuple[str, ...] = ()
    """The hashes of the start's weights that these replace. Empty for any."""
    pushed: bool = False
    """A trainer has sent them, so only workers have them."""
    version: str = ""
    """The name that they were given, if any."""
    sleep: int = 0
    """Its level."""
    mode: PauseMode = "wait"
    peers: tuple[WeightsSender, ...] = ()
    """For a worker that lacks pushed weights. They are never stored."""

    @property
    def weight_version(self) -> str:
        """What replies call these weights."""
        if not (self.folder or self.pushed):
            return ORIGINAL_WEIGHTS
        return self.version or (self.digest or f"order-{self.serial}")[:16]  # the first release stored no hash

    def for_start(self, start_digest: str | None) -> "Reload":
        """What it means to a worker with this start. A topic outlives a cluster, which may start on other weights."""
        if (self.folder or self.pushed) and (not self.starts or start_digest in self.starts):
            return self
        return Reload(self.serial, None, start_digest, sleep=self.sleep)


class CheckWeights(_Message):
    """Hash the weights in this folder, or those of the start, and see that they fit. The report has the result."""

    ticket: str
    folder: str | None


class ReceiveWeights(_Message):
    """Read a trainer's weights into host memory, and check them likewise."""

    ticket: str
    sender: WeightsSender
    seconds: float
    """For which the sender may be silent."""
    wanted: str | None
    """The hash of the weights that the cluster is to have now. A copy of those must not make room for these."""
    secret: bytes | None = None
    """The trainer's. Workers use the cluster's."""
    digest: str | None = None
    """As the first worker has found it."""


class WeightsCheck(msgspec.Struct, frozen=True):
    digest: str | None = None
    error: str | None = None


class StartFailure(msgspec.Struct, frozen=True):
    """Why a replica has not started, as it tells the registry."""

    replica: str
    deployment: str
    cause: str
    weights_serial: int = 0
    """Of the weights that it was after."""


class Outputs(_Message):
    """One engine step's tokens for one ingress."""

    outputs: list[Output]
    sent: float | None = None
    """On the worker's clock."""


class Ahead(_Message):
    """A piece of a long prompt's `PromptReport`, which whole could outgrow a message."""

    attempt: str
    index: int
    piece: PromptPiece


class Refused(_Message):
    attempt: str
    reason: str


class Prefill(_Message):
    """Compute these tokens' KV, and keep it under a lease."""

    attempt: str
    tokens: list[int]
    fingerprint: dict[str, str]
    cache_salt: str | None = None
    priority: int = 0
    donor: Donor | None = None
    by_layers: bool = False
    """Make offers within large steps too, and not only after each."""
    cached_only: bool = False
    """Compute nothing, and lend what the cache has."""
    takes: str | None = None
    """End this attempt, and lend all of its KV instead."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    shared: int = 0
    """As in `Resume`."""
    next_token: int = 0
    """The one after `tokens`. The KV of a head that drafts depends on it."""
    objectives: Objectives | None = None
    owner: Owner = Owner()
    spill: bool = False
    """No request waits for this loan, so the source ends it if one needs the room."""


class Spill(_Message):
    """Borrow this prefix and keep it, if what your cache would lose for it is older than what mine will."""

    loan: Prefill
    """What to ask for."""
    address: str
    """Where."""
    age: float
    """Seconds for which the blocks that the sender will soon evict have been unused."""
    earlier: int = 0
    """A shorter prefix to borrow first, for the snapshot at its end."""


class Offer(_Message):
    """How far the KV of `length` tokens has come. Each offer replaces the one before."""

    attempt: str
    pool: PoolDescriptor
    blocks: list[list[int]]
    """For each cache group, those that a later token needs, as far as the source has taken them."""
    length: int
    ready: int
    """Tokens that have KV in every layer."""
    ahead: int = 0
    """Tokens that have it in the pool's first `levels`."""
    levels: int = 0
    cached_tokens: int = 0
    lease: int = 0
    """Tells this job from an earlier one for the same attempt."""
    queued: float = 0.0
    """Seconds that the job waited to start."""
    state: list[int] = []
    """The blocks of the recurrent state, once all is ready."""


class Release(_Message):
    """The read has ended, or will never start."""

    attempt: str
    lease: int = 0
    ticket: int = 0
    """Tells this handoff from an earlier one for the same attempt."""
    spare_from: int | None = None
    """The reader has it all now, so the source's copy is spare from this block on. Other prompts share those before."""


class Released(_Message):
    attempt: str
    held: bool
    """Whether the blocks stayed pinned from the offer to the release. If not, what was read is worthless."""
    ticket: int = 0


class WorkerReport(msgspec.Struct, kw_only=True):
    """What a worker publishes in the registry."""

    id: str
    role: Role
    state: WorkerState = "ready"
    host: str
    pid: int
    address: str
    model_fingerprint: str
    numerics_fingerprint: str
    exact: bool
    """Whether prefill and decode gave the same bits in the worker's start-up probe."""
    costs: StepCosts
    """As it has learnt them."""
    step_rows: int
    prompt_rows: int
    """The most in a step, and in one in which nothing decodes."""
    step_share: float = 1.0
    """Of the gap objective, which it plans a step to take at most."""
    token_ms: float
    """Of a prompt's token in a full step."""
    load_score: float
    running: int
    waiting: int
    blocks_total: int
    blocks_held: int
    prefill_tokens: int
    generated_tokens: int
    kv_bytes_received: int
    kv_wait_seconds: float = 0.0
    kv_transports: dict[str, str] = {}
    swap_blocks: int = 0
    swap_restored_tokens: int = 0
    disk_restored_tokens: int = 0
    disk_bytes_read: int = 0
    disk_bytes_written: int = 0
    disk_failures: int = 0
    """Files that could not be read or written."""
    patience_seconds: float = 5.0
    """Its engine is taken to hang once it has been silent for so long."""
    migrated_requests: int = 0
    """Those that it took over with their KV."""
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    home: Role | None = None
    """The deployment that started it."""
    seats: int = 1
    """The sequences that it can run at once."""
    queued_tokens: int = 0
    """Of prompts, still to be computed here."""
    queued_seconds: float = 0.0
    deferred_seconds: float = 0.0
    """What those would take alone: the prompts that can still be on time, and the others."""
    deferrals: int = 0
    streams: int = 0
    """The answers that it generates or has been given."""
    stream_tokens: int = 0
    """The sum of their contexts."""
    work_done: Work = Work()
    """By all its steps."""
    blocks_wanted: int = 0
    """By the sequences that hold none yet."""
    start_seconds: float = 0.0
    """From the start of its process until it was ready."""
    steps: int = 0
    busy_seconds: float = 0.0
    weights_serial: int = 0
    weights_error: tuple[int, str] | None = None
    """Why it has not loaded the weights of that serial."""
    weights_checks: dict[str, WeightsCheck] = {}
    """The last few that it has made, by their tickets."""
    weights_order: Reload = msgspec.field(default_factory=Reload)
    """The last that it has carried out."""
    can_sleep: bool = False
    weights_held: dict[str, WeightsSender] = {}
    """Its copies of pushed weights, by their hashes."""
    start_digest: str = ""
    """The hash of the weights of the start."""
    ranks: int = 1
    """In its parallel group."""
    rank: int = 0
    """Later ranks report only if the parallel group is `data_parallel`, where each is a worker."""
    data_parallel: bool = False
    cache_epoch: int = 0
    """Of the last `Purge` that it has heard."""
    fault: str = ""
    """Why an audit has drained it."""

    @property
    def is_faulty(self) -> bool:
        return bool(self.fault)

    @property
    def kv_usage(self) -> float:
        return self.blocks_held / self.blocks_total


_AboutAttempt = Resume | Cancel | Recall | Pause | Stay | Prefill | Release
_AboutWeights = Inspect | CheckWeights | ReceiveWeights | Reload
_ToWorker = _AboutAttempt | _AboutWeights | Ping | Drain | Assign | Spill | Quarantine | Purge
Message = _ToWorker | Outputs | Ahead | Refused | Recalled | Paused | Shed | Pong | Inspected | Offer | Released

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode


def differing_fields(one: dict[str, str], other: dict[str, str]) -> str:
    """Of two model fingerprints."""
    return ", ".join(sorted(name for name in one | other if one.get(name) != other.get(name)))
