"""Changes the weights of an `LLM`'s engine, and has it sleep. No step runs meanwhile."""

import os
from collections.abc import Collection

from batonserve.cluster.weights.shared_weights import SharedWeights, file_pieces
from batonserve.engine.builder import open_disk_cache
from batonserve.engine.core import Engine
from batonserve.engine.sleep import NO_SLEEP_MODE
from batonserve.errors import BatonError
from batonserve.messages import SLEEP_TAGS, SleepTag
from batonserve.models.loading.host_weights import NamedTensors, WeightStaging


class OfflineWeights:
    def __init__(self, engine: Engine, ranks: int) -> None:
        self._engine = engine
        self._rank = engine.rank
        self._ranks = ranks
        self._staging = WeightStaging(engine.kernels.backend, engine.kernels.dimensions.dtype)
        self._folder: str | None = None
        """From which the weights can be read again. None stands for those of the start."""
        self._loss = ""
        """Why they cannot."""

    def update(self, weights: NamedTensors | str | os.PathLike[str]) -> None:
        folder = None
        if isinstance(weights, str | os.PathLike):
            folder = os.path.abspath(weights)
            self._rank.check(folder)
        elif self._ranks == 1:
            self._rank.check_alone(self._staging.copy(weights))
        else:
            self._rank.check(SharedWeights.write(file_pieces(weights)))
        self._rank.wake_up(["weights"])
        self._loss = "The last update_weights stopped part of the way. Call it again before generating."
        self._load()
        if folder:
            self._folder = folder
            self._loss = ""
        else:
            self._loss = "sleep(level=2) has dropped the weights that came as tensors. Call update_weights again."

    def sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise BatonError(f"A sleep has the level 1 or 2, and not {level!r:.40}.")
        if not self._rank.can_sleep:
            raise BatonError(NO_SLEEP_MODE)
        self._forget()
        self._rank.sleep(level)

    def wake_up(self, tags: Collection[SleepTag] | None) -> None:
        if isinstance(tags, str) or not set(tags or ()) <= set(SLEEP_TAGS):
            raise BatonError(f"tags must be a list with 'weights', 'kv_cache' or both, and not {tags!r:.80}.")
        if self._rank.is_asleep:
            self._rank.wake_up(tags or SLEEP_TAGS)
            self._open_disk_cache()

    def reset_prefix_cache(self) -> None:
        self._forget()
        self._open_disk_cache()

    def make_ready(self) -> None:
        """Weights that a sleep has dropped are read again only now, since a trainer usually brings others first."""
        if self._rank.is_asleep:
            raise BatonError("The engine is asleep. Call wake_up() first.")
        if self._rank.has_weights:
            return
        if self._loss:
            raise BatonError(self._loss)
        self._rank.check(self._folder, self._engine.fingerprint["weights"])
        self._load()

    def _load(self) -> None:
        self._forget()
        self._rank.load_checked()
        self._engine.adopt(self._rank.fingerprint())
        self._open_disk_cache()

    def _forget(self) -> None:
        if self._engine.disk:
            self._engine.disk.flush()
        self._engine.forget()

    def _open_disk_cache(self) -> None:
        """That takes a few steps."""
        if self._rank.has_weights and not self._rank.is_asleep:
            open_disk_cache(self._engine)
