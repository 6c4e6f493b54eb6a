"""Launches a Triton kernel on plain addresses, so that any framework's memory will do."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.tensor import DType, Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_EAGER_ROWS = 128
_EAGER, _PATIENT = tl.constexpr(1), tl.constexpr(2)
COMPILED = tl.constexpr(not INTERPRETED)
_launching = threading.local()


def triton_type(dtype: DType) -> tl.dtype:
    return tl.float8e4nv if dtype == "float8" else getattr(tl, dtype)


class Pointer:
    """What Triton needs of a tensor argument."""

    def __init__(self, tensor: Tensor) -> None:
        self._address = tensor.address
        self.dtype = triton_type(tensor.dtype)

    def data_ptr(self) -> int:
        return self._address

    def _in_place(self, *_: object, **__: object) -> Pointer:
        return self

    # The interpreter copies each tensor to the host and back with these. Ours are on the host already.
    untyped_storage = cpu = new_empty = set_ = storage_offset = size = stride = copy_ = _in_place


def card_of(backend: Backend) -> Card:
    return Card("interpreter", (0, 0), 1, 0) if INTERPRETED else backend.card()


def tiled(tensor: Tensor, *tile: int) -> TensorDescriptor:
    """Describe a tensor to the copy engine, which reads zeros and writes nothing past its edges."""
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
    return TensorDescriptor(Pointer(tensor), list(tensor.shape), strides, list(tile))


class Launcher:
    """From Hopper on, a step's kernels are chained by programmatic dependent launch.

    An eager kernel lets the next start while it works, which hides the gaps between short kernels and slows a large
    step by a few percent. A patient one lets the next start as soon as its last program has ended.
    """

    def __init__(self, backend: Backend, card: Card, chained: int = 0) -> None:
        self.eager = chained == _EAGER.value
        self._chained = chained
        self._backend = backend
        self._short = self._long = self
        if card.capability >= (9, 0) and not chained:
            self._short, self._long = (Launcher(backend, card, kind.value) for kind in (_EAGER, _PATIENT))
        if backend.device == "cuda":
            _bind_triton()

    def for_rows(self, rows: int) -> Launcher:
        return self._short if rows <= _EAGER_ROWS else self._long

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> Any:
        arguments = [Pointer(arg) if isinstance(arg, Tensor) else arg for arg in args]
        # Left to itself, the compiler fuses a multiply with an add in some kernels and not in others.
        options |= {"CHAINED": self._chained, "launch_pdl": bool(self._chained), "enable_fp_fusion": False}
        _launching.backend = self._backend
        try:
            return kernel[grid](*arguments, **options)
        finally:
            _launching.backend = None


@functools.cache
def _bind_triton() -> None:
    """Triton asks torch for the device and the stream. During our launches, the seam answers instead."""
    driver = CudaDriver()

    def answer(question: str, ours: Callable[[Backend], object]) -> None:
        theirs = getattr(driver, question)

        def either(*args: object) -> object:
            backend = getattr(_launching, "backend", None)
            return ours(backend) if backend else theirs(*args)

        setattr(driver, question, either)

    answer("get_current_device", lambda _: cuda_driver.enter())
    answer("get_device_capability", lambda backend: backend.card().capability)
    answer("get_current_stream", lambda backend: backend.stream())
    triton.runtime.driver.set_active(driver)


@triton.jit
def prefetch(lines: tl.tensor) -> None:
    """Start the cache lines at these addresses on their way to L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_rows(rows: tl.tensor, LENGTH: tl.tensor, AHEAD: tl.constexpr) -> None:
    """The first `AHEAD` 16-bit words at each address, but no more than `LENGTH` of them."""
    if AHEAD > 0:
        rows = rows.to(tl.pointer_type(tl.uint16))[:, None]
        prefetch(rows + tl.minimum(tl.arange(0, AHEAD // 64) * 64, LENGTH - 1)[None, :])


@triton.jit
def peek(word: tl.tensor) -> tl.tensor:
    """Read an int32 that no kernel writes. A `tl.load` in a loop would cost pipeline stages and shared memory."""
    if COMPILED:
        return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [word], tl.int32, is_pure=True, pack=1)
    else:
        return tl.load(word)


@triton.jit
def await_inputs(CHAINED: tl.constexpr, EARLY: tl.constexpr = False) -> None:
    """Wait for the kernel before, and if eager, let the next one start. If that is `EARLY`, during the wait.

    A program calls this before it reads activations or writes anything. Weights and the batch may be read earlier.
    At least one program must call it: a kernel that ended without waiting would let the next overtake the one before.
    """
    if CHAINED == _EAGER and EARLY:
        gdc_launch_dependents()
    if CHAINED:
        gdc_wait()
    if CHAINED == _EAGER and not EARLY:
        gdc_launch_dependents()
