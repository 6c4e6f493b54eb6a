"""The tensor seam on torch."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed

from batonserve.kernels.backend import Backend, Group
from batonserve.kernels.nccl import configure_nccl
from batonserve.kernels.tensor import DType, Tensor, nbytes


class TorchBackend(Backend):
    name = "torch"
    _first_graph: torch.cuda.CUDAGraph | None = None
    """Kept for its memory pool, which all graphs share."""

    @staticmethod
    def gpu_count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def cuda_version() -> str | None:
        return torch.version.cuda

    def memory_in_use(self) -> int:
        self.empty_cache()
        return torch.cuda.memory_reserved()

    def empty_cache(self) -> None:
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def adopt(self, memory: Tensor) -> Tensor:
        if self.device == "cuda":
            interface = {"shape": memory.shape, "typestr": "|u1", "data": (memory.address, False), "version": 2}
            native = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, memory=memory), device="cuda")
        else:
            native = torch.from_numpy(memory.array)
        assert native.data_ptr() == memory.address, "torch did not make a view"
        return Tensor(memory.address, memory.shape, memory.dtype, native)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = torch.empty(nbytes(shape, dtype), dtype=torch.uint8, device=self.device)
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = torch.zeros(nbytes(shape, dtype), dtype=torch.uint8, pin_memory=self.device == "cuda")
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        with _whole_sums() if self.device == "cuda" else contextlib.nullcontext():
            torch.mm(as_torch(x), as_torch(weight).T, out=as_torch(out))

    def join(self, rank: int, size: int, host: str, port: int, own_host: str | None = None) -> Group:
        # Left to itself, the store would listen on every interface.
        listener = None if rank else socket.create_server((host, port)).detach()
        store = torch.distributed.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=listener)
        if self.device != "cuda":
            return _GlooGroup(store, rank, size, own_host or host)
        configure_nccl()
        torch.distributed.init_process_group("nccl", store=store, rank=rank, world_size=size)
        return _NcclGroup()

    def _main_stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def _side_stream(self) -> int:
        return self._side.cuda_stream

    def _graph(self, work: Callable[[], None]) -> Callable[[], None]:
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache for each of the many graphs.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing):
            graph.capture_begin(
                self._first_graph.pool() if self._first_graph else None, capture_error_mode="thread_local"
            )
            try:
                work()
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph.replay

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    @cached_property
    def _capturing(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


class _GlooGroup:
    def __init__(self, store: torch.distributed.Store, rank: int, size: int, host: str) -> None:
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        self._group, self._store, self._size = gloo(store, rank, size, options), store, size

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._group.broadcast(_bytes(tensor), root).wait()

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        self._group.allgather([list(_bytes(out).chunk(self._size))], [_bytes(part)]).wait()

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        self._group.alltoall_base(_bytes(out), _bytes(parts), [], []).wait()


class _NcclGroup:
    def broadcast(self, tensor: Tensor, root: int) -> None:
        torch.distributed.broadcast(_bytes(tensor), root)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        torch.distributed.all_gather_into_tensor(_bytes(out), _bytes(part))

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        torch.distributed.all_to_all_single(_bytes(out), _bytes(parts))


@contextlib.contextmanager
def _whole_sums() -> Iterator[None]:
    """Ask cuBLAS not to split K, which makes it likely to agree with our product. The flags are process-wide."""
    flags = torch.backends.cuda.matmul
    names = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    before = {name: (getattr(flags, name), getattr(flags, f"{name}_split_k")) for name in names}
    library = torch.backends.cuda.preferred_blas_library()
    _spend_warning()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    for name in names:
        setattr(flags, name, (False, False))
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(library)
        for name, value in before.items():
            setattr(flags, name, value)


@functools.cache
def _spend_warning() -> None:
    """torch calls its first choice of a BLAS library experimental. It writes that from C++, past Python's filters."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        torch.backends.cuda.preferred_blas_library("cublaslt")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def copy_to_host(out: np.ndarray, tensor: torch.Tensor) -> None:
    """From any device, after the work that is queued for the tensor. `out` has its shape, and holds its bits."""
    torch.from_numpy(out).view(tensor.dtype).copy_(tensor.detach())


def greatest_magnitude(tensor: torch.Tensor) -> float:
    """NaN if it has one."""
    return float(torch.stack(torch.aminmax(tensor.detach())).abs().max()) if tensor.numel() else 0.0


def _bytes(tensor: Tensor) -> torch.Tensor:
    offset = tensor.address - tensor.owner.data_ptr()
    return tensor.owner[offset : offset + tensor.nbytes]


def as_torch(tensor: Tensor) -> torch.Tensor:
    return _bytes(tensor).view(getattr(torch, tensor.dtype)).view(tensor.shape)
