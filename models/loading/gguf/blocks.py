"""Repacks GGUF's blocks into our schemes. The types in `LAYOUTS` keep every code and scale."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import Packed, Scheme
from batonserve.kernels.tensor import NUMPY_TYPES, DType, convert
from batonserve.models.loading.finite import check_finite
from batonserve.models.loading.quantized.tensors import pad_packed
from batonserve.models.traits import Experts

Unpacked = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Codes, scales and offsets, with a row for each block: `weight = (code - zero) * scale + offset`."""
_BAND = 2**20
"""The weights that a thread unpacks at a time."""
_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
"""What IQ4's sixteen codes stand for."""


def _fields(octets: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds so many values in its lowest bits, the next so many above those, and so on."""
    runs = octets.reshape(len(octets), -1, run)
    return np.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).reshape(len(octets), -1)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _five_bits(octets: np.ndarray) -> np.ndarray:
    return _fields(octets[:, 4:], 4, 16) | np.unpackbits(octets[:, :4], 1, bitorder="little") << 4


def _scales_and_offsets(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of Q4_K and Q5_K: eight of each, in six bits. The last four have their top bits above the first four."""
    first, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    steps = np.concatenate([(first & 63).reshape(-1, 2, 4), (rest | first >> 6 << 4).reshape(-1, 2, 4)], 2)
    return _half(blocks, 0) * steps[:, 0], -_half(blocks, 2) * steps[:, 1]


def _signed_six_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low | high << 4).view(np.int8) - 32


def _q2_k(b: np.ndarray) -> Unpacked:
    return _fields(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4)


def _q3_k(b: np.ndarray) -> Unpacked:
    steps = _signed_six_bits(_fields(b[:, 96:104], 4, 8), _fields(b[:, 104:108], 2, 4))
    return _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2, _half(b, 108) * steps, None


def _q5_k(b: np.ndarray) -> Unpacked:
    return _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, *_scales_and_offsets(b)


def _q6_k(b: np.ndarray) -> Unpacked:
    codes = _signed_six_bits(_fields(b[:, :128], 4, 64), _fields(b[:, 128:192], 2, 32))
    return codes, _half(b, 208) * b[:, 192:208].view(np.int8), None


def _iq4_xs(b: np.ndarray) -> Unpacked:
    steps = _signed_six_bits(_fields(b[:, 4:8], 4, 1), _fields(b[:, 2:4], 2, 1))
    return _LEVELS[_fields(b[:, 8:], 4, 16)], _half(b, 0) * steps, None


@dataclass(frozen=True)
class Layout:
    bits: int
    """That our codes need."""
    group: int
    zero: int | None
    """None where each group has an offset."""
    unpack: Callable[[np.ndarray], Unpacked]


LAYOUTS = {
    "Q4_0": Layout(4, 32, 8, lambda b: (_fields(b[:, 2:], 4, 16), _half(b, 0), None)),
    "Q4_1": Layout(4, 32, None, lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": Layout(8, 32, 16, lambda b: (_five_bits(b[:, 2:]), _half(b, 0), None)),
    "Q5_1": Layout(8, 32, None, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q8_0": Layout(8, 32, 0, lambda b: (b[:, 2:].view(np.int8), _half(b, 0), None)),
    "Q2_K": Layout(4, 16, None, _q2_k),
    "Q3_K": Layout(4, 16, 4, _q3_k),
    "Q4_K": Layout(4, 32, None, lambda b: (_fields(b[:, 16:], 4, 32), *_scales_and_offsets(b))),
    "Q5_K": Layout(8, 32, None, _q5_k),
    "Q6_K": Layout(8, 16, 0, _q6_k),
    "IQ4_NL": Layout(8, 32, 0, lambda b: (_LEVELS[_fields(b[:, 2:], 4, 16)], _half(b, 0), None)),
    "IQ4_XS": Layout(8, 32, 0, _iq4_xs),
}


@dataclass(frozen=True)
class Blocks:
    """A matrix as the file has it."""

    name: str
    kind: str
    data: np.ndarray
    """A row of bytes for each output."""
    columns: range
    """Those of the inputs that are meant."""

    @property
    def layout(self) -> Layout:
        return LAYOUTS.get(self.kind) or Layout(8, 32, 0, self._rounded)

    def values(self, dtype: DType) -> np.ndarray:
        values = np.empty((len(self.data), len(self.columns)), NUMPY_TYPES[dtype])

        def fill(rows: np.ndarray) -> None:
            with np.errstate(invalid="ignore"):  # a scale that is not finite is named below
                band = self._dequantized(self.data[rows])[:, self.columns.start : self.columns.stop]
            check_finite(self.name, band, dtype)
            values[rows] = convert(band, dtype)

        with _threads() as pool:
            list(pool.map(fill, self.bands(np.arange(len(values)))))
        return values

    def bands(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, min(len(rows), -(-len(rows) * len(self.columns) // _BAND)))

    def packed(self, rows: np.ndarray, scheme: Scheme) -> Packed:
        """`scheme` may have wider codes and smaller groups than this type needs."""
        layout = self.layout
        with np.errstate(invalid="ignore"):  # a scale that is not finite is named below
            codes, scales, offsets = layout.unpack(self.data[rows].reshape(-1, _sizes(self.kind)[1]))
        check_finite(self.name, scales)
        codes, scales = codes.reshape(-1, layout.group), scales.reshape(-1)
        zeros = np.full_like(scales, layout.zero or 0)
        if offsets is not None:
            check_finite(self.name, offsets)
            flat, offsets = scales == 0, offsets.reshape(-1)  # no zero gives such a group its offset, but a scale can
            np.divide(-offsets, scales, zeros, where=~flat)
            codes[flat], scales[flat] = 1, offsets[flat]
        codes = codes.view(np.int8 if scheme.codes == "int8" else np.uint8).reshape(len(rows), -1)
        first, stop, group = self.columns.start, self.columns.stop, scheme.group

        def regrouped(array: np.ndarray) -> np.ndarray:
            return np.repeat(array, layout.group // group).reshape(len(rows), -1)[:, first // group : stop // group]

        if scheme.codes == "int4" or scheme.fractional:
            return pad_packed(scheme, codes[:, first:stop], regrouped(scales), regrouped(zeros))
        return pad_packed(scheme, codes[:, first:stop] - (layout.zero or 0), regrouped(scales), None)

    def _dequantized(self, data: np.ndarray) -> np.ndarray:
        import gguf

        return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[self.kind]))

    def _rounded(self, blocks: np.ndarray) -> Unpacked:
        """The library expands a type that we do not take apart, and it is rounded as Q8_0 would be."""
        size, length = _sizes(self.kind)
        rows = blocks.reshape(-1, self.data.shape[1] // length * length)  # it is slow on many short ones
        values = self._dequantized(rows).reshape(len(blocks) * size // 32, 32)
        scales = np.maximum(np.abs(values).max(1, keepdims=True), np.float32(1e-30)) / np.float32(127)
        return np.rint(values / scales).astype(np.int8), scales, None


class QuantizedTensors:
    """The matrices among `open_gguf`'s arrays that are blocks."""

    def __init__(self, arrays: dict[str, np.ndarray], experts: Experts | None) -> None:
        self._blocks: dict[str, Blocks] = {}
        for name, data in arrays.items():
            if data.dtype != np.uint8:
                continue
            stem, _, kind = name.rpartition(".")
            size, length = _sizes(kind)
            whole = Blocks(f"{stem}.weight", kind, data, range(data.shape[-1] // length * size))
            mlp, _, module = stem.partition(".shared_experts.")
            if not (experts and module):
                self._blocks[whole.name] = whole
                continue
            for index in range(experts.shared):  # the shared MLP runs as several experts
                ours = slice(index * experts.intermediate, (index + 1) * experts.intermediate)
                cut: dict = {"columns": whole.columns[ours]} if module == "down_proj" else {"data": data[ours]}
                self._blocks[f"{mlp}.experts.{experts.count + index}.{module}.weight"] = replace(whole, **cut)

    def get(self, name: str, shape: tuple[int, ...]) -> Blocks | None:
        blocks = self._blocks.get(name)
        if blocks and (found := (*blocks.data.shape[:-1], len(blocks.columns))) != shape:
            raise BatonError(f"{name} has the shape {found}, and the file's keys imply {shape}.")
        return blocks

    def packed(self, parts: dict[str, tuple[int, ...]], runs: Sequence[tuple[str, np.ndarray]]) -> Packed | None:
        """In the narrowest scheme that holds all the parts, whichever rows a rank takes. None if one is not blocks."""
        found = {name: blocks for name, shape in parts.items() if (blocks := self.get(name, shape))}
        if len(found) < len(parts):
            return None
        layouts = [blocks.layout for blocks in found.values()]
        narrow = all(layout.bits == 4 for layout in layouts)
        group, fractional = min(layout.group for layout in layouts), any(layout.zero is None for layout in layouts)
        scheme = Scheme("int4" if narrow else "int8", group, fractional=fractional)
        bands = [(found[name], band) for name, rows in runs for band in found[name].bands(rows)]
        with _threads() as pool:
            return Packed.join(list(pool.map(lambda work: work[0].packed(work[1], scheme), bands)))


def _sizes(kind: str) -> tuple[int, int]:
    """A block's weights and bytes."""
    import gguf

    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return size, length


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))
