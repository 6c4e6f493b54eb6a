"""Reads the keys and the list of tensors of a model's files, with the gguf library."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batonserve.errors import BatonError

MOST_READS = 2**22
"""Of a header's numbers and strings. A vocabulary of 256,000 with its merges takes a third of them."""


class Entry(NamedTuple):
    """Where a tensor is."""

    shard: int
    start: int
    size: int
    kind: str
    shape: tuple[int, ...]
    """Outputs first, as in numpy."""


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(files: list[Path]) -> Header:
    """The first shard has the keys."""
    parts = [_read_file(file, shard) for shard, file in enumerate(files)]
    keys, tensors = parts[0].keys, {name: entry for part in parts for name, entry in part.tensors.items()}
    for shard, (file, part) in enumerate(zip(files, parts, strict=True)):
        number, count = part.keys.get("split.no", 0), part.keys.get("split.count") or 1
        if (number, count) != (shard, len(files)):
            raise BatonError(
                f"{file} says that it is shard {number + 1} of {count}, and its name makes it {shard + 1} of "
                f"{len(files)}. Shards' names end like -00001-of-00003.gguf."
            )
    counts = {len(tensors), sum(len(part.tensors) for part in parts), keys.get("split.tensors.count", len(tensors))}
    if len(counts) > 1:
        raise BatonError(f"The shards of {files[0]} are not of one model: tensors are missing or repeated.")
    return Header(keys, tensors)


def _read_file(path: Path, shard: int) -> Header:
    import gguf

    reads = itertools.count()

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
            """The library's own reads on past the end of a cut file, and is several times slower."""
            if self.byte_order != "I":
                raise ValueError("it is big-endian")
            if next(reads) > MOST_READS:
                raise ValueError(f"its header has more than {MOST_READS} parts")
            if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
                raise ValueError(f"it is cut short, with {len(self.data)} bytes of at least {end}")
            return np.frombuffer(self.data, dtype, int(count), int(offset))

    try:
        reader = Reader(path)
        keys = {name: _shortest(field.contents(), field.types) for name, field in reader.fields.items()}
    except (OSError, ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise BatonError(f"{path} cannot be read as a GGUF file: {error}") from None
    for tensor in {tensor.tensor_type: tensor for tensor in reader.tensors}.values():
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]), np.uint8), tensor.tensor_type)
        except NotImplementedError:
            raise BatonError(f"{tensor.name} in {path} has the unsupported type {tensor.tensor_type.name}.") from None
    tensors = {
        t.name: Entry(shard, t.data_offset, t.n_bytes, t.tensor_type.name, (*t.shape[::-1].tolist(),))
        for t in reader.tensors
    }
    return Header(keys, tensors)


def _shortest(value: Any, types: list[Any]) -> Any:
    """A float32 becomes the decimal that it was made from, such as 1e-05, so that configs compare equal."""
    return float(str(np.float32(value))) if types[0].name == "FLOAT32" else value
