"""One process's part of an engine: its shard of the weights, its KV cache, and the runner over them."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from batonserve.engine.cache.disk.orders import Order, Outcome
from batonserve.engine.cache.disk.store import DiskStore
from batonserve.engine.cache.memory import AllocatePool, CacheMemory, count_blocks
from batonserve.engine.config import EngineConfig
from batonserve.engine.inputs.adapter_reader import AdapterReader
from batonserve.engine.model_runner import ModelRunner
from batonserve.engine.open_weights import OpenHead, OpenWeights, Origin, open_weights
from batonserve.engine.pooling.runner import PoolingRunner
from batonserve.engine.rank_group import Input, RankGroup
from batonserve.engine.sleep import NO_SLEEP_MODE, SleepMemory
from batonserve.engine.speculation.head_runner import HeadRunner
from batonserve.errors import BatonError
from batonserve.kernels.backend import Event
from batonserve.kernels.blocks import Pairs
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.messages import SLEEP_TAGS, SleepTag
from batonserve.models.adapters import AdapterSlots
from batonserve.models.decoder import Decoder
from batonserve.models.heads.eagle3 import Eagle3Head
from batonserve.models.heads.head import Head
from batonserve.models.heads.mtp import MTPHead
from batonserve.models.heads.target import TargetModel
from batonserve.models.identity import config_identity
from batonserve.models.loading.host_weights import HostWeights
from batonserve.models.loading.weights import Parts
from batonserve.models.pooling_model import PoolingModel
from batonserve.models.routes import RouteReader
from batonserve.models.shard import Ranks

_REFUSAL_BYTES = 1024


class Rank:
    def __init__(
        self,
        engine_config: EngineConfig,
        kernels: Kernels,
        rank_group: RankGroup,
        allocate: AllocatePool | None,
        card_share: float,
        pipelined: bool,
        report: Callable[[str], None],
        opened: OpenWeights,
        opened_head: OpenHead | None = None,
    ) -> None:
        """All of a worker's ranks are made at the same time."""
        self._engine_config = engine_config
        self._kernels = kernels
        self.rank_group = rank_group
        settings = engine_config.settings
        config = replace(engine_config.source.config, vision=engine_config.vision)
        backend = kernels.backend
        routes = engine_config.routes
        report("loading weights")
        self._weights = opened.weights
        self.has_weights = True
        """False after a sleep that dropped them, or a load that stopped part of the way."""
        self._sleep_memory = SleepMemory(backend) if settings.enable_sleep_mode else None
        if self._sleep_memory:
            self._weights.read_into(self._sleep_memory.weights)
        self._asleep: set[SleepTag] = set()
        """What any of the ranks may lack."""
        self._checked: OpenWeights | None = None
        self._opened_head = opened_head
        self._compare_with_other_ranks()
        ranks = Ranks(kernels, engine_config.shard, engine_config.owners, rank_group.group)
        self.adapter_reader = AdapterReader(engine_config, opened.base_tables)
        adapters = None
        if settings.adapts:
            room = settings.max_loras, settings.max_lora_rank, self._count_table_slots()
            adapters = AdapterSlots(config, kernels, engine_config.shard, *room)
        model: Decoder
        self.runner: ModelRunner
        self.head_runner: HeadRunner | None = None
        with self._refusing_together(), self._weights.loading(shown=not engine_config.rank):
            if config.pooling:
                model = PoolingModel(config, kernels, self._weights, ranks, routes, adapters)
                self.runner = PoolingRunner(model, kernels, pipelined, rank_group)
            elif settings.speculative_config and engine_config.has_head:
                most = settings.speculative_config.num_speculative_tokens
                taps = engine_config.eagle3.config.taps if engine_config.eagle3 else ()
                model = TargetModel(config, kernels, self._weights, ranks, routes, adapters, taps)
                head = self._load_head(model)
                self.runner = ModelRunner(model, kernels, pipelined, rank_group, head.max_drafting * most)
                self.head_runner = HeadRunner(head, self.runner, most, pipelined, rank_group)
            else:
                model = Decoder(config, kernels, self._weights, ranks, routes, adapters=adapters)
                self.runner = ModelRunner(model, kernels, pipelined, rank_group)
            self.encoder = config.vision.encoder(kernels) if config.vision and not engine_config.shard.rank else None
            if self.encoder:
                self.encoder.load(self._weights)
        opened.check_unchanged()
        if opened_head:
            opened_head.weights.check_unchanged()
        report("compiling kernels")
        for part in (self.runner, self.head_runner, self.encoder):
            if part:
                part.warm_up()

        self.cache_layout = engine_config.cache_layout
        blocks = self._least(count_blocks(engine_config, backend, card_share))
        releasable = self._sleep_memory.kv_cache if self._sleep_memory else None
        self.memory = memory = CacheMemory(engine_config, backend, blocks, allocate, releasable)
        self.disk = DiskStore(engine_config, backend, memory) if settings.disk_cache_dir else None
        self.routes = None
        if routes:
            self.routes = RouteReader(routes, kernels, memory.pool, self.cache_layout.places[-routes.layers :])
        capture = pipelined and rank_group.graphs and not settings.enforce_eager
        if capture:
            report("capturing graphs")
        self.runner.attach(memory.layers, self.cache_layout, capture)
        if self.head_runner:
            self.head_runner.attach(memory.layers[config.layers], capture)

    @property
    def graphs(self) -> int:
        return self.runner.graphs + (self.head_runner.graphs if self.head_runner else 0)

    @property
    def can_sleep(self) -> bool:
        return bool(self._sleep_memory)

    @property
    def is_asleep(self) -> bool:
        return bool(self._asleep)

    @property
    def shapes(self) -> Parts:
        """Of the tensors of which it has a part."""
        return self._weights.asked

    def fingerprint(self) -> dict[str, str]:
        """All that must match for another engine's KV to be of use. The number of ranks is not among it."""
        engine_config = self._engine_config
        storage = {
            "dtype": engine_config.dtype,
            "block_size": str(engine_config.dimensions.block_size),
            "routes": str(bool(engine_config.routes)),
        }
        storage |= {"kv_cache_dtype": engine_config.dimensions.kv_dtype, "mtp": str(bool(engine_config.mtp))}
        if self._opened_head:
            storage["eagle3"] = self._opened_head.weights.digest
        storage["quantization"] = str(engine_config.format and engine_config.settings.quantization)
        identity = config_identity(engine_config.source.config, engine_config.dimensions.max_length)
        return identity | storage | {"weights": self._weights.fingerprint}

    def swap(self, saving: bool, pairs: Pairs) -> None:
        """Copy blocks to the second tier or back, and wait."""
        with self.rank_group.swapping(saving, pairs):
            self.memory.swap(saving, pairs)

    def record(self) -> Event:
        """Mark the steps queued so far."""
        return self._kernels.backend.record()

    def use_disk(self, order: Order) -> Outcome:
        """On every rank, and wait. A key has failed if it has on any."""
        assert self.disk, "only an engine with a disk cache gives orders for it"
        others = self.rank_group.order_disk(order)
        try:
            own = self.disk.carry_out(order)
        finally:
            wait(others)
        return sum((other.result() for other in others), own)

    def share(self, kind: Input, number: int, values: Tensor | None = None) -> None:
        """Put the first rank's `values` where every rank's steps read them. `number` counts features, or is a slot."""
        row_metadata, adapters = self.runner.model.row_metadata, self.runner.model.adapters
        assert row_metadata, "only a model with row_metadata has further inputs"
        if adapters and adapters.tables and kind == "table":
            if self._engine_config.shard.size > 1:
                self.rank_group.announce_input(kind, number)
            return adapters.tables.fill(number, values, self.runner.model.ranks)
        target = row_metadata.features[:number] if kind == "features" else row_metadata.words
        target = adapters.store[number] if adapters and kind == "adapter" else target
        if values is not None:
            self._kernels.backend.copy(target, values)
        if self.rank_group.group and self._engine_config.shard.size > 1:
            self.rank_group.announce_input(kind, number)
            self.rank_group.group.broadcast(target, 0)

    def check(self, origin: Origin, digest: str | None = None) -> str:
        """Raise unless `load` would take these weights on every rank. Gives their hash, which must be `digest`."""
        checked = self._checked
        if isinstance(origin, HostWeights) and checked and checked.origin is origin:  # unlike files, they cannot change
            return checked.digest
        self._checked = None
        if digest:  # then the ranks can hash at the same time
            with self.rank_group.checking(origin, digest):
                opened = self._open(origin, digest)
        else:
            opened = self._open(origin, None)
            with self.rank_group.checking(origin, opened.digest):
                pass
        self._checked = opened
        return opened.digest

    def check_alone(self, weights: HostWeights) -> None:
        """Like `check`, for a rank with no others to tell the hash. So that is worked out while the weights load."""
        self._checked = None  # in case they are refused
        self._checked = self._open(weights, None)

    def load(self, origin: Origin) -> None:
        if not (self._checked and self._checked.origin == origin):
            self.check(origin)
        self.load_checked()

    def load_checked(self) -> None:
        """Overwrite the weights with those that were last checked, while no step runs. Their memory must be awake."""
        opened = self._checked
        assert opened, "weights are checked before they are loaded"
        self._checked = None
        with self.rank_group.loading():
            self.has_weights = False
            opened.check_unchanged()
            weights = opened.weights
            weights.overwrite(self._weights)
            with weights.loading(shown=not self._engine_config.rank):
                self.runner.model.load(weights)
                if self.head_runner:
                    self.head_runner.head.reload(weights)
                if self.encoder:
                    self.encoder.load(weights)
            self.record().synchronize()
            weights.close()
            self._weights = weights
            self.adapter_reader = AdapterReader(self._engine_config, opened.base_tables)
            opened.check_unchanged()
        self.has_weights = True

    def sleep(self, level: int) -> None:
        """On every rank, once the engine has forgotten its cache. Level 1 keeps the weights on the host."""
        if not self._sleep_memory:
            raise BatonError(NO_SLEEP_MODE)
        self.has_weights &= level == 1
        self._asleep.update(SLEEP_TAGS)
        with self.rank_group.sleeping(level):
            self._sleep_memory.sleep(saves_weights=self.has_weights)

    def wake_up(self, tags: Collection[SleepTag]) -> None:
        """On every rank. If it raises for lack of memory, it can be called again."""
        if self._sleep_memory and self._asleep:
            with self.rank_group.waking(tags):
                self._sleep_memory.wake_up(tags)
            self._asleep.difference_update(tags)

    def _load_head(self, target: TargetModel) -> Head:
        engine_config = self._engine_config
        opened = self._opened_head
        if engine_config.eagle3 and opened:
            return Eagle3Head(engine_config.eagle3.config, target, opened.kernels, opened.weights.weights)
        assert engine_config.mtp, "a head is of one of the two kinds"
        return MTPHead(engine_config.mtp, target, self._weights)

    def _open(self, origin: Origin, digest: str | None) -> OpenWeights:
        opened = open_weights(self._engine_config, self._kernels, origin, digest)
        opened.weights.check(self._weights.asked)
        if isinstance(origin, HostWeights):
            origin.is_finite = True
        return opened

    def _compare_with_other_ranks(self) -> None:
        """Each rank reads its own node's files, and only the first one's fingerprint is published."""
        if not self.rank_group.group:
            return
        own = hashlib.sha256(json.dumps(self.fingerprint(), sort_keys=True).encode()).digest()
        hashes = self._all_gather(own)
        if others := [rank for rank, theirs in enumerate(hashes) if theirs != hashes[0]]:
            raise BatonError(
                f"Rank {others[0]} has other weights or another config than rank 0. Give every node the same files."
            )

    @contextmanager
    def _refusing_together(self) -> Iterator[None]:
        """A rank checks only its own part of the weights. If it refuses that, the others say why, and do not wait."""
        try:
            yield
        except BatonError as error:
            self._gather_refusals(str(error))
            raise
        for rank, refusal in enumerate(self._gather_refusals("")):
            if refusal:
                raise BatonError(f"Rank {rank}: {refusal}")

    def _gather_refusals(self, own: str) -> list[str]:
        refusals = self._all_gather(own.encode()[:_REFUSAL_BYTES].ljust(_REFUSAL_BYTES))
        return [refusal.decode(errors="ignore").strip() for refusal in refusals]

    def _count_table_slots(self) -> int:
        """Of ranks that share requests, only the first reads adapters."""
        shard = self._engine_config.shard
        count = 0 if shard.rank else self.adapter_reader.count_table_slots()
        if shard.size == 1:
            return count
        return int.from_bytes(self._all_gather(count.to_bytes(4, "little"))[0], "little")

    def _least(self, count: int) -> int:
        """Ranks that share requests share block numbers too."""
        if self._engine_config.shard.size == 1:
            return count
        counts = self._all_gather(count.to_bytes(4, "little"))
        return min(int.from_bytes(each, "little") for each in counts)

    def _all_gather(self, own: bytes) -> list[bytes]:
        """Every rank's, in order. They must have one length, in whole words of four bytes."""
        if not self.rank_group.group:
            return [own]
        backend = self._kernels.backend
        words = np.frombuffer(own, np.int32).copy()
        gathered = backend.empty((self._engine_config.ranks, len(words)), "int32")
        self.rank_group.group.all_gather(gathered, backend.upload(words))
        return [row.tobytes() for row in backend.download(gathered)]
