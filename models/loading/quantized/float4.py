"""The tensors of MXFP4 and NVFP4, which their producers lay out alike: two codes a byte, the low nibble first."""

from dataclasses import replace

import numpy as np

from batonserve.kernels.packing import MXFP4, NVFP4, Packed, Scheme
from batonserve.kernels.small_floats import E4M3, E8M0_NAN, from_e8m0
from batonserve.models.loading.finite import damaged
from batonserve.models.loading.quantized.tensors import MatrixTensors, fields, pad_packed


def read_mxfp4(tensors: MatrixTensors) -> Packed:
    codes = _codes(tensors, "weight_packed", MXFP4)
    return pad_packed(MXFP4, codes, e8m0_scales(tensors, "weight_scale", tensors.inputs // MXFP4.group), None)


def read_nvfp4(tensors: MatrixTensors, kind: str, global_scales: np.ndarray) -> Packed:
    """`kind` is the tensor of codes. `global_scales`, [rows, 1], multiply the weights."""
    codes = _codes(tensors, kind, NVFP4)
    scales = E4M3[tensors.float8("weight_scale", tensors.inputs // NVFP4.group)]
    if np.signbit(scales).any():
        raise tensors.error("weight_scale", "has a negative scale, which NVFP4 does not allow")
    return replace(pad_packed(NVFP4, codes, scales, None), global_scales=global_scales[:, 0])


def e8m0_scales(tensors: MatrixTensors, kind: str, groups: int) -> np.ndarray:
    exponents = tensors.codes(kind, np.uint8, groups)
    if exponents.max() == E8M0_NAN:
        raise damaged(f"{tensors.stem}.{kind}", "a NaN")
    return from_e8m0(exponents)


def _codes(tensors: MatrixTensors, kind: str, scheme: Scheme) -> np.ndarray:
    if tensors.inputs % scheme.group:
        raise tensors.error(kind, f"has {tensors.inputs} inputs, which are not whole groups of {scheme.group}")
    return fields(tensors.codes(kind, np.uint8, tensors.inputs // 2), 4)
