"""A model's tensors as a checkpoint has them."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import EllipsisType

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.host_memory import thread_count
from batonserve.kernels.interface import Kernels
from batonserve.kernels.packing import Packed
from batonserve.kernels.tensor import NUMPY_TYPES, DType, Tensor, convert
from batonserve.kernels.uploader import Uploader
from batonserve.models.config import ModelConfig
from batonserve.models.loading.digest import BackgroundDigest, remembered_digest
from batonserve.models.loading.finite import check_finite
from batonserve.models.loading.gguf.blocks import QuantizedTensors
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.mapped import Arrays, release
from batonserve.models.loading.progress import Advance, show_progress, unseen
from batonserve.models.loading.quantized.formats import EMBEDDING, FORMATS, UNEMBEDDING, Format, Stored
from batonserve.models.loading.quantized.rounding import bands_around, dequantize, quantize
from batonserve.models.loading.quantized.stored import read_packed, take_inputs
from batonserve.models.loading.quantized.tensors import is_floating
from batonserve.models.loading.weights import Parts, Weights

Runs = list[tuple[str, np.ndarray]]
"""Rows of joined tensors, as each tensor's name and some of its own rows."""
_BAND = 2**22
"""The values that a thread scans, or sends to the device, at a time. For so few, `check_finite` starts no threads."""
_CONVERTED_PIECE = 2**19
"""The values that are converted at a time, which stay in a core's cache."""


class CheckpointWeights(Weights):
    """Only the rows that are asked for are read and checked. The pages of mapped files are then given back."""

    def __init__(
        self,
        kernels: Kernels,
        arrays: Arrays,
        config: ModelConfig,
        layout: str,
        format: Format | None = None,
        shows_progress: bool = True,
    ) -> None:
        super().__init__(kernels, format)
        self._shows_progress = shows_progress
        self._readers = ThreadPoolExecutor(thread_count())
        self._uploader = Uploader(kernels.backend)
        self._hashing: Future[str] | None = None
        self._arrays = standardise(arrays, config, layout)
        for array in arrays.values():  # some were compared or copied
            release(array)
        self._unread: Counter[str] = Counter()
        """The bytes of each module that has yet to be read."""
        for name, array in self._arrays.items():
            self._unread[_module(name)] += array.nbytes
        self._modules = set(self._unread)
        self._advance: Advance = unseen
        self._config = config
        self._finite: set[str] = set()
        """The tensors that have been scanned whole."""
        self.separate_head = self._has_head = _has_head(self._arrays)
        self._tied = config.tied and not self.separate_head
        """As the files have it, whatever model they are read into."""
        self._ours = FORMATS.get(config.quantized.format) if config.quantized else format
        """The format, be it asked for or stored, if it is one of Baton's. None stores its unembedding rounded."""
        self._rounds_unembedding = bool(self._ours and self._ours.unembedding)
        is_gguf = config.quantized and config.quantized.method == "gguf"
        self._blocks = QuantizedTensors(self._arrays, config.experts) if is_gguf else None

    @cached_property
    def fingerprint(self) -> str:
        return self._hashing.result() if self._hashing else remembered_digest(self._arrays, self._shows_progress)

    def start_hashing(self, digest: BackgroundDigest) -> None:
        """For arrays that cannot change, which can so be checked and read meanwhile."""
        self._hashing = digest.of(self._arrays)

    def take_as_finite(self) -> None:
        self._finite.update(self._arrays)

    def close(self) -> None:
        if self._hashing:
            self._hashing.result()  # a load has not ended until its fingerprint is known
        self._readers.shutdown()
        self._arrays = {}
        self._blocks = None

    def check(self, parts: Parts) -> None:
        if EMBEDDING in parts and self._config.reads_unembedding:
            self._check_head(served_separately=UNEMBEDDING in parts)
        self.asked |= parts
        self._in_threads(self._scan, list(parts.items()))

    def _in_threads(self, work: Callable[..., None], calls: Sequence[tuple[object, ...]]) -> None:
        """It raises the first call's error, and only once no thread still reads the files."""
        if len(calls) == 1:
            return work(*calls[0])
        futures = [self._readers.submit(work, *arguments) for arguments in calls]
        try:
            for future in futures:
                future.result()
        finally:
            wait([future for future in futures if not future.cancel()])

    def _scan(self, name: str, shape: tuple[int, ...]) -> None:
        is_whole = not shape or name in self._finite  # which still checks its shape and type
        for band in [None] if is_whole else _bands(np.arange(shape[0]), shape):
            with self._open(name, shape, band, None):
                pass
        self._finite.add(name)

    def _check_head(self, served_separately: bool) -> None:
        """New weights go into the memory of the old, and must give the bits that a start with them would."""
        if self.separate_head and not served_separately:
            raise BatonError(
                f"The checkpoint's {UNEMBEDDING} differs from its embedding, and the model that is served has one "
                "table for both. Start new workers with this checkpoint."
            )
        if self._tied and served_separately and self._rounds_unembedding:
            raise BatonError(
                f"The checkpoint ties {UNEMBEDDING} to its embedding, and the model that is served has a quantised "
                "one of its own. Start new workers with this checkpoint."
            )

    @contextmanager
    def loading(self, shown: bool) -> Iterator[None]:
        total = sum(self._unread.values())
        with show_progress("Loading weights", total, shown and self._shows_progress) as self._advance:
            yield
        self._advance = unseen
        self._readers.shutdown()  # which frees their pinned buffers
        self._readers = ThreadPoolExecutor(thread_count())

    def read(self, parts: Parts, rows: np.ndarray | None = None) -> Tensor:
        shapes = list(parts.values())
        rows = np.arange(sum(shape[0] for shape in shapes)) if rows is None else rows
        tensor = self._allocate((len(rows), *shapes[0][1:]))
        stream = self._stream()

        def read_band(name: str, band: np.ndarray, first: int) -> None:
            with self._open(name, parts[name], band, self._dtype) as values:
                self._uploader.copy(tensor[first : first + len(band)], Tensor.over(values), stream)

        bands = [(name, band) for name, run in _runs(parts, rows) for band in _bands(run, parts[name])]
        self.asked |= {name: parts[name] for name, _ in bands}  # in an order that no thread decides
        firsts = itertools.accumulate((len(band) for _, band in bands), initial=0)
        self._in_threads(read_band, [(name, band, first) for (name, band), first in zip(bands, firsts, strict=False)])
        self._count_as_read(parts)
        return tensor

    def read_columns(self, name: str, shape: tuple[int, int], part: int, parts: int) -> Tensor:
        tensor = self._allocate((shape[0], shape[1] // parts))
        stream = self._stream()

        def read_band(band: np.ndarray) -> None:
            with self._open(name, shape, band, self._dtype) as values:
                ours = np.hsplit(values, parts)[part]
                self._uploader.copy(tensor[band[0] : band[-1] + 1], Tensor.over(ours), stream)

        self._in_threads(read_band, [(band,) for band in _bands(np.arange(shape[0]), shape)])
        self._count_as_read([name])
        return tensor

    def _stream(self) -> int:
        backend = self._kernels.backend
        return backend.stream() if backend.device == "cuda" else 0

    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self._count_as_read([name])
        with self._open(name, shape, None, "float32") as values:
            return np.array(values)

    def _packed(self, parts: Parts, rows: np.ndarray) -> Packed | None:
        runs = _runs(parts, rows)
        if self._blocks:
            return self._packed_blocks(self._blocks, parts, runs)
        pieces = [self._packed_rows(name, parts[name], run) for name, run in runs]
        if not (packed := [piece for piece in pieces if piece is not None]):
            return None
        if len(packed) < len(pieces) or not all(map(packed[0].can_join, packed)):
            first = next(iter(parts)).removesuffix(".weight")
            raise BatonError(f"{first} and the matrices that run with it are not quantised alike, or in one order.")
        self._count_as_read(parts)
        return Packed.join(packed)

    def can_join(self, parts: Parts) -> bool:
        samples = [self._stored_rows(name, shape, np.arange(1)) for name, shape in parts.items()]
        packed = [sample for sample in samples if sample is not None]
        return not packed or (len(packed) == len(samples) and all(map(packed[0].can_join, packed)))

    def _alike_experts(self, parts: Parts, rows: np.ndarray, experts: int) -> int:
        if self._blocks or not self._config.quantized:
            return experts
        first_rows = _runs(parts, rows[:: len(rows) // experts])
        samples = (self._stored_rows(name, parts[name], row) for name, row in first_rows)
        formats = [sample and (sample.scheme, sample.zeros is None) for sample in samples]
        return next((index for index, format in enumerate(formats) if format != formats[0]), experts)

    def _packed_blocks(self, gguf: QuantizedTensors, parts: Parts, runs: Runs) -> Packed | None:
        packed = gguf.packed(parts, runs)
        for name, _ in runs:
            if blocks := gguf.get(name, parts[name]):
                release(blocks.data)
        self._count_as_read(parts)
        return packed

    def _packed_rows(self, name: str, shape: tuple[int, ...], rows: np.ndarray) -> Packed | None:
        """None for a matrix that is neither stored quantised nor rounded now."""
        rounds = self._ours if self._format or name == UNEMBEDDING else None
        scheme = rounds.scheme(name) if rounds else None
        if scheme is None:
            return self._stored_rows(name, shape, rows)
        # Rows are rounded with those that may share their scales, so that no code depends on what a rank takes.
        around = bands_around(rows, shape[0])
        with self._open(name, shape, around, None) as values:
            return quantize(values, scheme)[np.searchsorted(around, rows)]

    def _stored_rows(self, name: str, shape: tuple[int, ...], rows: np.ndarray) -> Packed | None:
        """None unless the checkpoint has it quantised."""
        stored = self._config.quantized
        is_plain = name in self._arrays and is_floating(self._arrays[name])
        if not stored or self._blocks or is_plain or len(shape) != 2:
            return None
        stem = name.removesuffix(".weight")
        if stem in self._modules:
            return read_packed(self._arrays, stored, stem, (shape[0], shape[1]), rows)
        return self._shared_expert_rows(stored, stem, shape, rows)

    def _shared_expert_rows(self, stored: Stored, stem: str, shape: tuple[int, ...], rows: np.ndarray) -> Packed | None:
        """A quantised shared MLP is stored whole, and runs as several experts. None if `stem` is not one of those."""
        experts = self._config.experts
        numbered = re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)", stem)
        if not (experts and numbered) or int(numbered[2]) < experts.count:
            return None
        whole = f"{numbered[1]}.shared_experts.{numbered[3]}"
        size = experts.intermediate
        first = (int(numbered[2]) - experts.count) * size
        if numbered[3] != "down_proj":
            return read_packed(self._arrays, stored, whole, (size * experts.shared, shape[1]), rows + first)
        return take_inputs(
            read_packed(self._arrays, stored, whole, (shape[0], size * experts.shared), rows), first, size
        )

    @contextmanager
    def _open(
        self, name: str, shape: tuple[int, ...], rows: np.ndarray | None, dtype: DType | None
    ) -> Iterator[np.ndarray]:
        """Some rows of a tensor, or all, as finite numbers. Without a `dtype`, they may have any floating-point one.

        They may be a view of a file, whose pages are given back at the end.
        """
        self.asked[name] = shape
        index = _as_index(rows)
        if self._blocks and (blocks := self._blocks.get(name, shape)):
            yield replace(blocks, data=blocks.data[index]).values(dtype or "float32")
            release(blocks.data)
            return
        name = self._stored_name(name)
        packed = None
        if self._config.quantized:
            packed = self._stored_rows(name, shape, np.arange(math.prod(shape[:1]))[index])
        whole = dequantize(packed) if packed else self._plain(name, shape)
        values = whole if packed else whole[index]
        if name not in self._finite:
            check_finite(name, values, self._dtype)
        yield _convert(values, dtype) if dtype else values
        release(values if isinstance(index, slice) else whole)  # other threads may be reading the rest

    def _stored_name(self, name: str) -> str:
        if name == UNEMBEDDING and self._tied:
            return EMBEDDING
        if name == UNEMBEDDING and not self._has_head:
            raise BatonError(
                f"The checkpoint has no {name}. If the embedding serves as it, set tie_word_embeddings in config.json."
            )
        return name

    def _plain(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._arrays or not is_floating(self._arrays[name]):
            raise BatonError(f"The checkpoint has no floating-point tensor {name}.")
        if self._arrays[name].shape != shape:
            raise BatonError(f"{name} has the shape {self._arrays[name].shape}, and config.json implies {shape}.")
        return self._arrays[name]

    def _count_as_read(self, names: Iterable[str]) -> None:
        """Whole, whatever part of them was this rank's."""
        self._advance(sum(self._unread.pop(_module(name), 0) for name in names))


def _convert(values: np.ndarray, dtype: DType) -> np.ndarray:
    if values.dtype == NUMPY_TYPES[dtype] or values.size <= _CONVERTED_PIECE:
        return convert(values, dtype)
    converted = np.empty(values.shape, NUMPY_TYPES[dtype])
    pieces = -(-values.size // _CONVERTED_PIECE)
    for source, target in zip(np.array_split(values, pieces), np.array_split(converted, pieces), strict=True):
        target[...] = convert(source, dtype)
    return converted


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _bands(rows: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    height = max(_BAND // math.prod(shape[1:]), 1)
    return [rows[first : first + height] for first in range(0, len(rows), height)]


def _as_index(rows: np.ndarray | None) -> np.ndarray | slice | EllipsisType:
    """A slice where that will do, since it copies nothing."""
    if rows is None:
        return ...
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _has_head(arrays: dict[str, np.ndarray]) -> bool:
    """A quantised one has other names than `UNEMBEDDING`."""
    return any(name.startswith("lm_head.") and name != "lm_head.bias" for name in arrays)


def _runs(parts: Parts, rows: np.ndarray) -> Runs:
    """Cut rows of the joined parts into runs of one part's own."""
    names, starts = list(parts), np.cumsum([0, *(shape[0] for shape in parts.values())])
    owners = np.searchsorted(starts, rows, "right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[[0, *cuts]], np.split(rows, cuts), strict=True)
    return [(names[owner], run - starts[owner]) for owner, run in runs]
