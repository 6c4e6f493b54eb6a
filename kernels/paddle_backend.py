"""The tensor seam on PaddlePaddle 3.3. Its GPU calls were checked against Paddle's source, and have not been run."""

import os
import signal
import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import psutil

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend, Group
from batonserve.kernels.nccl import configure_nccl
from batonserve.kernels.tensor import DType, Tensor, nbytes

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "No ccache found")
    import paddle
    import paddle.distributed
    from paddle.device.cuda.graphs import CUDAGraph

# Importing Paddle replaces the process's handler of SIGTERM with one that prints a crash report.
paddle.disable_signal_handler()
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


class PaddleBackend(Backend):
    name = "paddle"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._place = paddle.CUDAPlace(0) if device == "cuda" else paddle.CPUPlace()

    @staticmethod
    def gpu_count() -> int:
        return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else 0

    @staticmethod
    def cuda_version() -> str | None:
        version = str(paddle.version.cuda_version)
        return version if version[:1].isdigit() else None  # a build without CUDA says "False"

    def memory_in_use(self) -> int:
        self.empty_cache()
        return int(paddle.device.cuda.memory_reserved(0))

    def empty_cache(self) -> None:
        if self.device == "cuda":
            paddle.device.cuda.empty_cache()

    def adopt(self, memory: Tensor) -> Tensor:
        """On the CPU, Paddle itself never touches the weights or the KV cache."""
        if self.device == "cuda":
            raise BatonError("On a GPU, --enable-sleep-mode needs --backend torch.")
        return memory

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = paddle.empty([_whole_words(shape, dtype)], "uint8", device=self._place)
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        memory = paddle.zeros([_whole_words(shape, dtype)], "uint8", device=paddle.CPUPlace())
        memory = memory.pin_memory() if self.device == "cuda" else memory
        return Tensor(memory.data_ptr(), shape, dtype, memory)

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._deliver(out, paddle.matmul(_native(x), _native(weight), transpose_y=True, out=_native(out)))

    def join(self, rank: int, size: int, host: str, port: int, own_host: str | None = None) -> Group:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface(own_host or host))
        os.environ.update(
            PADDLE_DISTRI_BACKEND="nccl" if self.device == "cuda" else "gloo",
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(size),
            PADDLE_MASTER=f"{host}:{port}",
            PADDLE_CURRENT_ENDPOINT=f"{host}:{port}",  # required, and not used
            MASTER_ADDR=host,
            MASTER_PORT=str(port),
            FLAGS_selected_gpus="0",
        )
        configure_nccl()
        paddle.distributed.init_parallel_env()
        return _PaddleGroup(self, rank, size)

    def _deliver(self, out: Tensor, result: Any) -> None:
        """Paddle may give an operation's output new memory instead of filling the tensor that it was handed."""
        if result.data_ptr() != out.address:
            self.copy(out, Tensor(result.data_ptr(), out.shape, out.dtype, result))

    def _main_stream(self) -> int:
        # Paddle's current stream belongs to the process and not to a thread, so it is read and never switched.
        return int(paddle.device.current_stream(self._place).stream_base.cuda_stream)

    def _side_stream(self) -> int:
        return int(self._side.stream_base.cuda_stream)

    def _graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """Paddle captures, and replays on, its current stream."""
        graph = CUDAGraph(self._place, "thread_local", pool_id=self._graph_pool)
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    @cached_property
    def _side(self) -> Any:
        return paddle.device.Stream(self._place, priority=1)

    @cached_property
    def _graph_pool(self) -> int:
        return int(paddle.base.core.CUDAGraph.gen_new_memory_pool_id())


class _PaddleGroup:
    def __init__(self, backend: PaddleBackend, rank: int, size: int) -> None:
        self._backend = backend
        self._rank = rank
        self._size = size

    def broadcast(self, tensor: Tensor, root: int) -> None:
        paddle.distributed.broadcast(native := _bytes(tensor), root)
        self._backend._deliver(tensor, native)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        paddle.distributed.stream.all_gather(native := _bytes(out), _bytes(part))
        self._backend._deliver(out, native)

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        if self._backend.device == "cuda":
            paddle.distributed.stream.alltoall_single(native := _bytes(out), _bytes(parts))
            self._backend._deliver(out, native)
        else:  # Paddle's Gloo has no all-to-all
            everything = self._backend.empty((self._size, *parts.shape), parts.dtype)
            self.all_gather(everything, parts)
            out.array[...] = everything.array[:, self._rank]


def _interface(host: str) -> str:
    return next(name for name, addresses in psutil.net_if_addrs().items() if host in (a.address for a in addresses))


def _whole_words(shape: tuple[int, ...], dtype: DType) -> int:
    """A buffer can be viewed as another type only if that type's size divides its own."""
    return max(-(-nbytes(shape, dtype) // 4) * 4, 4)


def _native(tensor: Tensor) -> Any:
    """The type is changed before slicing: the other way round, Paddle 3.3 points the view at the wrong offset."""
    first = (tensor.address - tensor.owner.data_ptr()) // nbytes((1,), tensor.dtype)
    native = tensor.owner.view(tensor.dtype)._slice(first, first + tensor.size).view(list(tensor.shape))
    assert native.data_ptr() == tensor.address, "Paddle did not make a view"
    return native


def _bytes(tensor: Tensor) -> Any:
    return _native(tensor.view((tensor.nbytes,), "uint8"))
