"""Copies blocks with stores that bypass the cache.

libc does that only for one large copy. For a block it first reads each line that it will overwrite, a third of the
traffic, and it pushes the engine's weights out of the cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from batonserve.kernels.cpu.lanes import Lowering, compiled

LINE = 64


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Lowering:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE // 8)
        to, origin = (builder.inttoptr(address, line.as_pointer()) for address in args)
        store = builder.store(builder.load(origin, align=1, typ=line), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.intp, types.intp), emit


@intrinsic
def _fence(_: Any) -> Lowering:
    def emit(_: Any, builder: Any, *__: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@compiled
def stream_blocks(target: np.ndarray, source: np.ndarray, pairs: np.ndarray) -> None:
    """Pools are bytes, [layers, blocks, bytes], and the target's blocks are whole, aligned lines."""
    for layer in range(len(target)):
        for pair in pairs:
            to, origin = np.intp(target[layer, pair[0]].ctypes.data), np.intp(source[layer, pair[1]].ctypes.data)
            for at in range(0, target.shape[2], LINE):
                _stream_line(to + at, origin + at)
    _fence()
