"""Turns an adapter's files into what its slots must hold, for the weights that are served."""

from dataclasses import dataclass

import numpy as np

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.messages import Adapter
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD
from batonserve.models.adapters import AdapterSlots
from batonserve.models.loading.base_tables import BaseTables
from batonserve.models.loading.peft import SavedAdapter, has_tables, read_adapter
from batonserve.models.loading.peft_tables import OwnTable, own_tables
from batonserve.models.pooling import Reranker
from batonserve.models.pooling_model import AdaptedScore

_MOST_TABLES_BY_DEFAULT = 4


@dataclass(frozen=True)
class Traits:
    """What the host must know of an adapter for as long as the device has it."""

    adapts_embedding: bool
    adapts_head: bool
    """Whether it has factors there."""
    depends_on_base: bool
    """If so, other weights may give it other tables."""
    score: AdaptedScore | None


@dataclass(frozen=True)
class ArrangedAdapter:
    factors: np.ndarray
    tables: dict[str, np.ndarray]
    """By the module's name."""
    traits: Traits


class AdapterReader:
    """For one set of weights. Any thread may use it."""

    def __init__(self, engine_config: EngineConfig, base: BaseTables) -> None:
        self._engine_config = engine_config
        self._config = engine_config.source.config
        self._base = base

    def count_table_slots(self) -> int:
        """Unless the settings say, as many as the adapters of the start need, up to a few."""
        asked = self._engine_config.settings.max_lora_tables
        if asked is not None:
            return asked
        count = 0
        for adapter in set(self._engine_config.adapters.values()):
            try:
                if has_tables(adapter.folder, self._config):
                    count += len(self._own_tables(self._read(adapter)).keys() - self._kept_on_host)
            except BatonError:  # its requests are told why, and the others are served
                continue
            if count >= _MOST_TABLES_BY_DEFAULT:
                return _MOST_TABLES_BY_DEFAULT
        return count

    def arrange(self, adapter: Adapter, slots: AdapterSlots) -> ArrangedAdapter:
        dtype = self._engine_config.dtype
        saved = self._read(adapter)
        own = self._own_tables(saved)
        on_device = {name: table for name, table in own.items() if name not in self._kept_on_host}
        _check_room(on_device, len(slots.tables.store) if slots.tables else 0)
        tables = {}
        for name, table in on_device.items():
            assert slots.tables, "there is room"
            tables[name] = slots.tables.arrange(name, table.read(name, dtype))
        score = None
        if isinstance(self._config.pooling, Reranker) and self._config.reads_unembedding:
            head = own[LM_HEAD].read(LM_HEAD, dtype) if LM_HEAD in own else None
            score = AdaptedScore.of(self._config.pooling, head, saved.factors.get(LM_HEAD))
        saved.check_unchanged()
        traits = Traits(EMBED_TOKENS in saved.factors, LM_HEAD in saved.factors, saved.tables.depend_on_base, score)
        return ArrangedAdapter(slots.arrange(saved.factors), tables, traits)

    @property
    def _kept_on_host(self) -> set[str]:
        """A reranker's score is computed there."""
        return {LM_HEAD} if self._config.pooling else set()

    def _read(self, adapter: Adapter) -> SavedAdapter:
        saved, digest = read_adapter(adapter.folder, self._config, self._engine_config.settings.max_lora_rank)
        if digest != adapter.digest:
            raise BatonError(f"The adapter in {adapter.folder} has changed since it was loaded. Load it again.")
        return saved

    def _own_tables(self, saved: SavedAdapter) -> dict[str, OwnTable]:
        return own_tables(saved.tables, self._base, self._engine_config.dtype, self._config.reads_unembedding)


def _check_room(tables: dict[str, OwnTable], room: int) -> None:
    if len(tables) > room:
        causes = ", and ".join(table.cause for table in tables.values())
        raise BatonError(
            f"The adapter has tables of its own: {causes}. There is room for {room}. "
            f"Start with --max-lora-tables {len(tables)} or more."
        )
