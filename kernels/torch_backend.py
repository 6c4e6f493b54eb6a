"""The tensor seam on torch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from batonserve.kernels.backend import Backend, Card, Event, Passed
from batonserve.kernels.tensor import DType, Tensor, nbytes


class TorchBackend(Backend):
    name = "torch"

    @staticmethod
    def gpu_count() -> int:
        return torch.cuda.device_count()

    def card(self) -> Card:
        found = torch.cuda.get_device_properties(0)
        return Card(found.name, (found.major, found.minor), found.multi_processor_count, found.total_memory)

    def memory_in_use(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def memory_free(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = torch.empty(nbytes(shape, dtype), dtype=torch.uint8, device=self.device)
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        tensor = self.empty(shape, dtype)
        tensor.owner.zero_()
        return tensor

    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = torch.zeros(nbytes(shape, dtype), dtype=torch.uint8, pin_memory=self.device == "cuda")
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def copy(self, target: Tensor, source: Tensor) -> None:
        if self.device == "cpu":
            target.array[...] = source.array
        else:
            ours = isinstance(target.owner, torch.Tensor) and isinstance(source.owner, torch.Tensor)
            _bytes(target).copy_(_bytes(source), non_blocking=ours)

    def record(self) -> Event:
        return torch.cuda.current_stream().record_event() if self.device == "cuda" else Passed()

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._side) if self.device == "cuda" else contextlib.nullcontext()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        if self.device == "cpu":
            return work
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache for each of the many graphs.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        with _whole_sums() if self.device == "cuda" else contextlib.nullcontext():
            torch.mm(_typed(x), _typed(weight).T, out=_typed(out))

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    @cached_property
    def _capturing(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _graph_pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()


@contextlib.contextmanager
def _whole_sums() -> Iterator[None]:
    """Ask cuBLAS not to split K, which makes it likely to agree with our product. The flags are process-wide."""
    flags = torch.backends.cuda.matmul
    names = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    before = {name: (getattr(flags, name), getattr(flags, f"{name}_split_k")) for name in names}
    library = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    for name in names:
        setattr(flags, name, (False, False))
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(library)
        for name, value in before.items():
            setattr(flags, name, value)


def _bytes(tensor: Tensor) -> torch.Tensor:
    if not isinstance(tensor.owner, torch.Tensor):
        return torch.from_numpy(tensor.view((tensor.nbytes,), "uint8").array)
    offset = tensor.address - tensor.owner.data_ptr()
    return tensor.owner[offset : offset + tensor.nbytes]


def _typed(tensor: Tensor) -> torch.Tensor:
    return _bytes(tensor).view(getattr(torch, tensor.dtype)).view(tensor.shape)
