"""The memory that a rank gives back while it sleeps: its weights and its KV cache."""

from collections.abc import Collection

from batonserve.kernels.backend import Backend
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import Tensor
from batonserve.messages import SleepTag

NO_SLEEP_MODE = "Sleeping needs --enable-sleep-mode, or enable_sleep_mode=True, from the start."


class SleepMemory:
    def __init__(self, backend: Backend) -> None:
        self.weights = Releasable(backend)
        self.kv_cache = Releasable(backend)
        self._backend = backend
        self._saved: Tensor | None = None
        """The weights on the host. It is kept from one sleep to the next, since pinning it takes seconds."""

    def sleep(self, saves_weights: bool) -> None:
        if not saves_weights:
            self._saved = None
        elif self.weights.contents.nbytes and not self.weights.is_released:
            if self._saved is None:
                self._saved = self._backend.host_memory(self.weights.contents.nbytes)
            self._copy(self._saved, self.weights.contents)
        self.weights.release()
        self.kv_cache.release()
        self._backend.empty_cache()

    def wake_up(self, tags: Collection[SleepTag]) -> None:
        self._backend.empty_cache()  # a trainer in this process shares the framework's allocator
        if "weights" in tags and self.weights.is_released:
            self.weights.restore()
            if self._saved is not None:
                self._copy(self.weights.contents, self._saved)
        if "kv_cache" in tags:
            self.kv_cache.restore()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._backend.copy(target, source)
        self._backend.record().synchronize()
