"""Rounds a matrix to a scheme, and back. It runs on the host, so that every device gets the same codes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batonserve.kernels.packing import GREATEST, QUAD_MASK, QUAD_SHIFTS, QUAD_ZERO, SPAN, Packed, Scheme, padded
from batonserve.kernels.small_floats import E2M1, E4M3, from_e8m0, to_e8m0, to_float4, to_float8
from batonserve.kernels.tensor import convert

_TINY = np.float32(1e-30)
_CLIPS = (1.0, 0.94, 0.88, 0.82, 0.76)
_LINE, _QUAD_STEP = (120.0, 1147.0), 0.064
"""The slope and offset whose 256 words best cover four normal values, and a code's worth of their deviation."""


def _quads(words: np.ndarray) -> np.ndarray:
    return ((words.astype(np.int32)[..., None] >> np.array(QUAD_SHIFTS) & QUAD_MASK) - QUAD_ZERO).astype(np.float32)


_QUADS = _quads(np.floor(np.arange(256) * _LINE[0] + _LINE[1] + 0.5))


def quantize(weight: np.ndarray, scheme: Scheme, importance: np.ndarray | None = None) -> Packed:
    """`importance` is each input's mean square. Only a band of rows at a time is widened to float32."""
    inputs = weight.shape[1]
    if importance is not None:
        importance = np.pad(importance / max(importance.mean(), _TINY), (0, padded(inputs) - inputs)) + 0.01
        importance = np.ones_like(importance) if scheme.rotated else importance

    def band(first: int) -> Packed:
        values = np.pad(convert(weight[first : first + SPAN], "float32"), ((0, 0), (0, padded(inputs) - inputs)))
        values = rotated(values) if scheme.rotated else values
        grouped = values.reshape(len(values), -1, scheme.group or values.shape[1])
        weights = None if importance is None else importance.reshape(grouped.shape[1:]).astype(np.float32)
        codes, scales, *more = _ROUNDERS[scheme.codes](grouped, weights)
        return Packed(scheme, inputs, codes.reshape(len(values), -1), scales[..., 0], *more)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return Packed.join(list(pool.map(band, range(0, len(weight), SPAN))))


def bands_around(rows: np.ndarray, outputs: int) -> np.ndarray:
    """All rows of the bands that have these. No scale is shared beyond a band, so they can be rounded alone."""
    around = (np.unique(rows // SPAN)[:, None] * SPAN + np.arange(SPAN)).ravel()
    return around[around < outputs]


def dequantize(weight: Packed) -> np.ndarray:
    """The float32 matrix that the codes stand for, as it multiplies inputs that have not been prepared."""
    scheme = weight.scheme
    if scheme.is_float:
        values = (E4M3 if scheme.bits == 8 else E2M1)[weight.codes]
    elif weight.lines is not None:
        slopes, offsets = np.hsplit(weight.lines.astype(np.float64), 2)
        values = _quads(np.floor(weight.codes * slopes + offsets + 0.5)).reshape(len(weight), -1)
    else:
        values = weight.codes.astype(np.float32)
    groups = np.arange(values.shape[1]) // (scheme.group or values.shape[1])
    if weight.zeros is not None:
        values -= weight.zeros[:, groups]
    values *= weight.whole_scales()[:, groups]
    values = (rotated(values) if scheme.rotated else values)[:, : weight.inputs]  # the transform is its own inverse
    if weight.smoothing is not None:
        values = values * weight.smoothing[1]
    return values if weight.order is None else values[:, np.argsort(weight.order)]


def rotated(values: np.ndarray) -> np.ndarray:
    """The orthonormal Hadamard transform of each span. Sums are made in one order, whatever the machine's BLAS."""
    spans = values.reshape(-1, SPAN)
    for _ in range(SPAN.bit_length() - 1):
        spans = np.hstack([spans[:, ::2] + spans[:, 1::2], spans[:, ::2] - spans[:, 1::2]])
    return spans.reshape(values.shape) * np.float32(SPAN**-0.5)


def _int8(values: np.ndarray, _: np.ndarray | None) -> tuple[np.ndarray, ...]:
    scales = np.maximum(np.abs(values).max(-1, keepdims=True), _TINY) / np.float32(GREATEST["int8"])
    return np.rint(values / scales).astype(np.int8), scales


def _float8(values: np.ndarray, _: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """A band's rows share their scales, which makes square blocks."""
    scales = np.maximum(np.abs(values).max((0, 2), keepdims=True), _TINY) / np.float32(GREATEST["float8"])
    return to_float8(values / scales), np.repeat(scales, len(values), 0)


def _mxfp4(values: np.ndarray, _: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """By the rule of the microscaling formats: a group's greatest magnitude comes to lie from 4 up to 8."""
    peaks = np.maximum(np.abs(values).max(-1, keepdims=True), _TINY)
    scales = from_e8m0(to_e8m0(peaks) - 2)
    return to_float4(values / scales), scales


def _int4(values: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """With weights, each group's range is narrowed as far as that lessens its error."""
    low, high = np.minimum(values.min(-1, keepdims=True), 0), np.maximum(values.max(-1, keepdims=True), 0)
    widest = np.maximum(high - low, _TINY) / np.float32(15)
    zeros = np.rint(-low / widest)

    def codes(scales: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values / scales) + zeros, 0, 15)

    scales = widest
    if weights is not None:
        errors = [(((codes(widest * c) - zeros) * (widest * c) - values) ** 2 * weights).sum(-1) for c in _CLIPS]
        scales = widest * np.array(_CLIPS, np.float32)[np.argmin(errors, 0)][..., None]
    return codes(scales).astype(np.uint8), scales, zeros[..., 0]


def _int2(values: np.ndarray, weights: np.ndarray | None) -> tuple:
    """A group's scale is 1 to 15 times its row's, and each four weights take the byte whose codes are nearest."""
    wanted = np.sqrt((values**2).mean(-1, keepdims=True)) * np.float32(_QUAD_STEP)
    unit = convert(convert(np.maximum(wanted.max(1, keepdims=True), _TINY) / 15, "bfloat16"), "float32")
    scales = np.clip(np.rint(wanted / unit), 1, 15) * unit
    scales[np.arange(len(values)), wanted[..., 0].argmax(1)] = 15 * unit[:, 0]
    weights = (np.ones(values.shape[1:], np.float32) if weights is None else weights).reshape(-1, 4)
    terms, codes = np.vstack([-2 * _QUADS.T, _QUADS.T**2]), np.empty((len(values), len(weights)), np.uint8)
    for row, quads in enumerate((values / scales).reshape(len(values), -1, 4)):
        codes[row] = (np.hstack([quads * weights, weights]) @ terms).argmin(1)
    return codes, scales, None, np.tile(np.array(_LINE, np.float32), (len(values), 1))


_ROUNDERS = {"int8": _int8, "float8": _float8, "int4": _int4, "float4": _mxfp4, "int2": _int2}
