"""Launches a Triton kernel on plain addresses, so that any framework's memory will do."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_launching = threading.local()


class Pointer:
    """What Triton needs of a tensor argument."""

    def __init__(self, tensor: Tensor) -> None:
        self._address = tensor.address
        self.dtype = getattr(tl, tensor.dtype)

    def data_ptr(self) -> int:
        return self._address

    def _in_place(self, *_: object, **__: object) -> Pointer:
        return self

    # The interpreter copies each tensor to the host and back with these. Ours are on the host already.
    untyped_storage = cpu = new_empty = set_ = storage_offset = size = stride = copy_ = _in_place


class Launcher:
    """With `chained`, a kernel starts while the one before it ends (programmatic dependent launch, from Hopper on)."""

    def __init__(self, backend: Backend, chained: bool) -> None:
        self.chained = chained
        self._backend = backend
        if backend.device == "cuda":
            _bind_triton()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> Any:
        arguments = [Pointer(arg) if isinstance(arg, Tensor) else arg for arg in args]
        # Left to itself, the compiler fuses a multiply with an add in some kernels and not in others.
        options |= {"CHAINED": self.chained, "launch_pdl": self.chained, "enable_fp_fusion": False}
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
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Wait for the kernel before, and let the next one start.

    Every program calls this before it reads activations or writes anything, even if it has no work: a kernel that
    ended without waiting would let the next overtake the one before. Weights and the batch may be read earlier.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
