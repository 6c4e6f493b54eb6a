"""Reads a quantised checkpoint's matrices without changing a code, and lays out the tensors of our own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import SPAN, Packed, Scheme, padded
from batonserve.kernels.tensor import convert
from batonserve.models.loading.finite import check_finite, check_float8
from batonserve.models.loading.quantized.formats import BLOCK_FP8, FORMATS, QUADS, Stored

Arrays = dict[str, np.ndarray]
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where each of a word's eight outputs is."""


class _Tensors:
    """Those of one matrix."""

    def __init__(self, arrays: Arrays, stem: str) -> None:
        self._arrays, self.stem = arrays, stem

    def get(self, kind: str) -> np.ndarray | None:
        return self._arrays.get(f"{self.stem}.{kind}")

    def whole(self, kind: str, dtype: type, *shape: int) -> np.ndarray:
        if (array := self._shaped(kind, shape)).dtype != dtype:
            raise BatonError(f"{self.stem}.{kind} must be of {np.dtype(dtype)}, not {array.dtype}.")
        return array

    def real(self, kind: str, *shape: int) -> np.ndarray:
        values = convert(self._shaped(kind, shape), "float32")
        check_finite(f"{self.stem}.{kind}", values)
        return values

    def float8(self, kind: str, *shape: int) -> np.ndarray:
        codes = self.whole(kind, np.uint8, *shape)
        check_float8(f"{self.stem}.{kind}", codes)
        return codes

    def optional(self, kind: str, *shape: int) -> np.ndarray | None:
        return None if self.get(kind) is None else self.real(kind, *shape)

    def _shaped(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        if (array := self.get(kind)) is None:
            raise BatonError(f"The checkpoint has no tensor {self.stem}.{kind}.")
        if array.shape != shape:
            raise BatonError(f"{self.stem}.{kind} has the shape {array.shape}, and config.json implies {shape}.")
        return array


def read_packed(arrays: Arrays, stored: Stored, stem: str, outputs: int, inputs: int) -> Packed | None:
    """None for a matrix that was left as it was."""
    tensors = _Tensors(arrays, stem)
    if (plain := tensors.get("weight")) is not None and plain.dtype != np.uint8:
        return None
    return _READERS[stored.method](tensors, stored, outputs, inputs)


def take_inputs(weight: Packed, first: int, count: int) -> Packed:
    """The matrix of some of its inputs, from the start of a group."""
    group = weight.scheme.group
    if weight.order is not None or count % group or weight.scheme.codes == "int2":
        raise BatonError(f"Quantised shared experts must be whole groups of {group} wide, and not reordered.")
    start, stop = first // group, (first + count) // group
    scales, zeros = (a if a is None else a[:, start:stop] for a in (weight.scales, weight.zeros))
    assert scales is not None
    return pad_packed(weight.scheme, weight.codes[:, first : first + count], scales, zeros)


def own_tensors(weight: Packed) -> Arrays:
    """What `_own` reads. An "int2" matrix has FastDeploy's tensors, whose last axis is the outputs."""
    if weight.lines is None:
        optional = {"zeros": weight.zeros, "offsets": weight.bias, "smoothing": weight.smoothing}
        present = {kind: array for kind, array in optional.items() if array is not None}
        return {"codes": weight.dense_codes(), "scales": weight.scales} | present
    units = convert(weight.scales.max(1) / 15, "bfloat16")
    steps = np.rint(weight.scales / convert(units, "float32")[:, None]).astype(np.uint8)
    tensors = {"quant_weight": weight.codes.T, "weight_scale": (steps[:, ::2] << 4 | steps[:, 1::2]).T}
    return tensors | {"super_scales": units, "code_scale": weight.lines[:, 0], "code_zp": weight.lines[:, 1]}


def _own(tensors: _Tensors, stored: Stored, outputs: int, inputs: int) -> Packed:
    scheme, width = FORMATS[stored.format].scheme(tensors.stem), padded(inputs)
    if scheme == QUADS:
        pairs = tensors.whole("weight_scale", np.uint8, outputs, width // SPAN)
        steps = np.stack([pairs >> 4, pairs & 15], -1).reshape(outputs, -1)
        lines = np.stack([tensors.real(kind, outputs) for kind in ("code_scale", "code_zp")], 1)
        codes = tensors.whole("quant_weight", np.uint8, outputs, width // 4)
        return Packed(scheme, inputs, codes, steps * tensors.real("super_scales", outputs)[:, None], lines=lines)
    groups, zeros = width // (scheme.group or width), None
    if scheme.codes == "int4":
        pairs = tensors.whole("codes", np.uint8, outputs, width // 2).reshape(outputs, -1, SPAN // 2)
        codes = np.concatenate([pairs & 15, pairs >> 4], -1).reshape(outputs, width)
        zeros = tensors.real("zeros", outputs, groups)
    elif scheme.codes == "int8":
        codes = tensors.whole("codes", np.int8, outputs, width)
    else:
        codes = tensors.float8("codes", outputs, width)
    packed = Packed(scheme, inputs, codes, tensors.real("scales", outputs, groups), zeros)
    return replace(
        packed, bias=tensors.optional("offsets", outputs), smoothing=tensors.optional("smoothing", 2, inputs)
    )


def _fp8(tensors: _Tensors, _: Stored, outputs: int, inputs: int) -> Packed:
    """Scales for the whole, for rows or for blocks. Those of activations are found anew for each token."""
    codes = tensors.float8("weight", outputs, inputs)
    spans = padded(inputs) // SPAN
    kind = "weight_scale" if tensors.get("weight_scale_inv") is None else "weight_scale_inv"
    found = tensors.get(kind)
    if found is not None and found.shape in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
        scales = np.broadcast_to(tensors.real(kind, *found.shape).reshape(-1, 1), (outputs, spans))
    else:
        scales = np.repeat(tensors.real(kind, padded(outputs) // SPAN, spans), SPAN, 0)[:outputs]
    return pad_packed(BLOCK_FP8, codes, scales, None)


def _gptq(tensors: _Tensors, stored: Stored, outputs: int, inputs: int) -> Packed:
    """With `desc_act` a group's inputs lie anywhere, so they are brought together, and the activations with them."""
    group, each = stored.group or padded(inputs), 32 // stored.bits
    groups = -(-inputs // group)
    codes = _fields(tensors.whole("qweight", np.int32, inputs // each, outputs).T, stored.bits)
    zeros = _fields(tensors.whole("qzeros", np.int32, groups, outputs // each), stored.bits).T
    zeros = (zeros.astype(np.int32) + stored.zero_offset) % 2**stored.bits
    order, plain = None, np.arange(inputs) // group
    if tensors.get("g_idx") is not None and (owners := tensors.whole("g_idx", np.int32, inputs) - plain).any():
        order = np.argsort(owners + plain, kind="stable").astype(np.int32)
        if not np.array_equal((owners + plain)[order], plain):
            raise BatonError(f"{tensors.stem}.g_idx does not make groups of {group}.")
        codes = codes[:, order]
    if stored.bits == 8:
        codes, zeros = (codes ^ 128).view(np.int8), zeros - 128
    scheme = Scheme("int8" if stored.bits == 8 else "int4", group)
    return replace(pad_packed(scheme, codes, tensors.real("scales", groups, outputs).T, zeros), order=order)


def _awq(tensors: _Tensors, stored: Stored, outputs: int, inputs: int) -> Packed:
    def by_output(kind: str, rows: int) -> np.ndarray:
        nibbles = _fields(tensors.whole(kind, np.int32, rows, outputs // 8), 4).reshape(rows, -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(rows, outputs).T

    group = stored.group or padded(inputs)
    groups = -(-inputs // group)
    scales = tensors.real("scales", groups, outputs).T
    return pad_packed(Scheme("int4", group), by_output("qweight", inputs), scales, by_output("qzeros", groups))


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Each word's fields along the last axis, the lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def pad_packed(scheme: Scheme, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> Packed:
    def widened(array: np.ndarray, width: int) -> np.ndarray:
        return np.pad(array, ((0, 0), (0, width - array.shape[1])))

    width = padded(codes.shape[1])
    groups = -(-width // scheme.group)
    zeros = zeros if zeros is None else widened(zeros, groups).astype(np.float32)
    return Packed(scheme, codes.shape[1], widened(codes, width), widened(scales, groups), zeros)


_READERS: dict[str, Callable[[_Tensors, Stored, int, int], Packed]] = {
    "baton": _own,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
}
