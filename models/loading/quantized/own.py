"""The checkpoints that `baton quantize` writes."""

from dataclasses import replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import MXFP4, SPAN, Packed, Scheme, padded
from batonserve.kernels.small_floats import to_e8m0
from batonserve.kernels.tensor import convert
from batonserve.models.config_json import Json
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.quantized.float4 import e8m0_scales
from batonserve.models.loading.quantized.formats import CHECKPOINT_VERSION, FORMATS, QUADS, Stored
from batonserve.models.loading.quantized.tensors import MatrixTensors


def read_config(raw: Json) -> Stored:
    if raw.get("version") != CHECKPOINT_VERSION or raw.get("format") not in FORMATS:
        found = f"{raw.get('format')!r} of version {raw.get('version')!r}"
        raise BatonError(f"The checkpoint is in the format {found}. This release reads version {CHECKPOINT_VERSION}.")
    return Stored("baton", raw["format"], nearest=raw["format"])


def read_matrix(tensors: MatrixTensors, stored: Stored) -> Packed:
    scheme = FORMATS[stored.format].scheme(tensors.stem)
    if scheme is None:
        raise tensors.error("weight", f"is missing, and {stored.format} does not quantise it")
    if scheme == QUADS:
        return _read_quads(tensors)
    width = padded(tensors.inputs)
    groups = width // (scheme.group or width)
    scales = e8m0_scales(tensors, "scales", groups) if scheme == MXFP4 else tensors.reals("scales", groups)
    zeros = tensors.reals("zeros", groups) if scheme.codes == "int4" else None
    packed = Packed(scheme, tensors.inputs, _read_codes(tensors, scheme, width), scales, zeros)
    if tensors.has("offsets"):
        packed = replace(packed, bias=tensors.reals("offsets"))
    if tensors.has("smoothing"):
        smoothing = tensors.stored("smoothing", None, 2, tensors.inputs)
        packed = replace(packed, smoothing=tensors.finite("smoothing", smoothing))
    return packed


def own_tensors(weight: Packed) -> Arrays:
    """What `read_matrix` reads. An "int2" matrix has FastDeploy's tensors, whose last axis is the outputs."""
    if weight.lines is None:
        scales = to_e8m0(weight.scales) if weight.scheme == MXFP4 else weight.scales
        optional = {"zeros": weight.zeros, "offsets": weight.bias, "smoothing": weight.smoothing}
        present = {kind: array for kind, array in optional.items() if array is not None}
        return {"codes": weight.dense_codes(), "scales": scales} | present
    units = convert(weight.scales.max(1) / 15, "bfloat16")
    steps = np.rint(weight.scales / convert(units, "float32")[:, None]).astype(np.uint8)
    tensors = {"quant_weight": weight.codes.T, "weight_scale": (steps[:, ::2] << 4 | steps[:, 1::2]).T}
    return tensors | {"super_scales": units, "code_scale": weight.lines[:, 0], "code_zp": weight.lines[:, 1]}


def _read_codes(tensors: MatrixTensors, scheme: Scheme, width: int) -> np.ndarray:
    if scheme.codes == "int8":
        return tensors.codes("codes", np.int8, width)
    if scheme.codes == "float8":
        return tensors.float8("codes", width)
    pairs = tensors.codes("codes", np.uint8, width // 2).reshape(len(tensors.rows), -1, SPAN // 2)
    return np.concatenate([pairs & 15, pairs >> 4], -1).reshape(len(pairs), width)


def _read_quads(tensors: MatrixTensors) -> Packed:
    width = padded(tensors.inputs)
    pairs = tensors.codes("weight_scale", np.uint8, width // SPAN)
    steps = np.stack([pairs >> 4, pairs & 15], -1).reshape(len(pairs), -1)
    scales = steps * tensors.reals("super_scales")[:, None]
    lines = np.stack([tensors.reals("code_scale"), tensors.reals("code_zp")], 1)
    return Packed(QUADS, tensors.inputs, tensors.codes("quant_weight", np.uint8, width // 4), scales, lines=lines)
