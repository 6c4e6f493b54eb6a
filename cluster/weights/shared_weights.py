"""A trainer's weights in an anonymous memory file, of which all the processes of one host can share one copy.

The file has the tensors, then their list in msgpack, and then that list's length in 8 bytes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
import psutil

from batonserve.errors import BatonError
from batonserve.kernels.host_memory import copy_bytes
from batonserve.kernels.tensor import NUMPY_TYPES, nbytes
from batonserve.kvtransfer.shm import MemoryFile
from batonserve.models.loading.host_weights import HostWeights, NamedTensors, trainer_tensors

_ALIGNMENT = 64
_SPARE_BYTES = 2**29
"""Of the host's memory, which a copy leaves to the processes that serve."""
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, array_like=True):
    name: str
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[_Size, ...]
    start: _Size


@dataclass(eq=False)
class SharedWeights(HostWeights):
    file: MemoryFile

    @classmethod
    def open(cls, file: MemoryFile) -> "SharedWeights":
        memory = file.map()
        arrays = {}
        try:
            length = int.from_bytes(memory[-8:].tobytes(), "little")
            for entry in msgspec.msgpack.decode(memory[-8 - length : -8].data, type=list[_Entry]):
                values = memory[entry.start : entry.start + nbytes(entry.shape, entry.dtype)]
                arrays[entry.name] = values.view(NUMPY_TYPES[entry.dtype]).reshape(entry.shape)
        except (msgspec.DecodeError, ValueError) as error:
            raise BatonError(f"What was sent is not a set of weights: {error}.") from None
        return cls(arrays, file)

    @classmethod
    def write(cls, pieces: Iterable[np.ndarray]) -> "SharedWeights":
        """From a file's bytes."""
        file = MemoryFile.create()
        size = 0
        for piece in filter(len, pieces):
            if psutil.virtual_memory().available < len(piece) + _SPARE_BYTES:
                raise BatonError(f"The host's memory is full, after {size / 2**30:.1f} GiB of weights.")
            copy_bytes(file.grow(len(piece)), piece)
            size += len(piece)
        return cls.open(file)


def file_pieces(weights: NamedTensors) -> Iterator[np.ndarray]:
    """The bytes of their file. Each piece overwrites the last, since new pages cost more than the copy."""
    entries = []
    start = 0
    memory = np.empty(0, np.uint8)
    for tensor in trainer_tensors(weights):
        size = nbytes(tensor.shape, tensor.dtype)
        padded = size + -size % _ALIGNMENT
        if len(memory) < padded:
            memory = np.empty(padded, np.uint8)
        piece = memory[:padded]
        piece[size:] = 0
        tensor.copy_to(piece[:size].view(NUMPY_TYPES[tensor.dtype]).reshape(tensor.shape))
        entries.append((tensor.name, tensor.dtype, tensor.shape, start))
        start += len(piece)
        yield piece
    listed = msgspec.msgpack.encode(entries)
    yield np.frombuffer(listed + len(listed).to_bytes(8, "little"), np.uint8)
