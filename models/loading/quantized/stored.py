"""Finds the reader for a quantised checkpoint. Readers change no code and no scale."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import Packed, padded
from batonserve.models.config_json import Json
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.quantized import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, own
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import MatrixTensors, pad_packed


class _Reader(NamedTuple):
    read_config: Callable[[Json], Stored | None]
    read_matrix: Callable[[MatrixTensors, Stored], Packed]


_READERS = {
    "baton": _Reader(own.read_config, own.read_matrix),
    "fp8": _Reader(fp8.read_config, fp8.read_matrix),
    "compressed-tensors": _Reader(compressed_tensors.read_config, compressed_tensors.read_matrix),
    "modelopt": _Reader(modelopt.read_config, modelopt.read_matrix),
    "mxfp4": _Reader(mxfp4.read_config, mxfp4.read_matrix),
    "gptq": _Reader(gptq.read_config, gptq.read_matrix),
    "awq": _Reader(awq.read_config, awq.read_matrix),
}
"""By `quant_method`."""
_OTHER_NAMES = {"fbgemm_fp8": "fp8", "modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt"}


def read_stored(raw: Json | None) -> Stored | None:
    """`raw` is the checkpoint's `quantization_config`."""
    if not raw:
        return None
    is_modelopt = "quant_algo" in raw or "quantization" in raw  # some of its releases name no method
    method = str(raw.get("quant_method", "modelopt" if is_modelopt else None)).lower()
    if method == "gguf":
        return Stored("gguf", "gguf")
    reader = _READERS.get(_OTHER_NAMES.get(method, method))
    if reader is None:
        raise BatonError(
            f"This checkpoint is quantised by {method!r} (quantization_config), which is not supported. "
            "FP8, compressed-tensors, ModelOpt, MXFP4, GPTQ, AWQ and those of `baton quantize` are."
        )
    return reader.read_config(raw)


def read_packed(arrays: Arrays, stored: Stored, stem: str, shape: tuple[int, int], rows: np.ndarray) -> Packed:
    """Those rows of a matrix, in memory of their own."""
    tensors = MatrixTensors(arrays, stem, *shape, rows)
    packed = _READERS[stored.method].read_matrix(tensors, stored)
    tensors.release()
    return packed


def take_inputs(weight: Packed, first: int, count: int) -> Packed:
    """The matrix of some of its inputs, from the start of a group."""
    if count == weight.inputs:
        return weight
    scheme = weight.scheme
    by_row = weight.scales.shape[1] == 1
    if weight.order is not None or scheme.codes == "int2" or (not by_row and count % scheme.group):
        raise BatonError(f"Quantised shared experts must be whole groups of {scheme.group} wide, and not reordered.")
    groups = slice(None) if by_row else slice(first // scheme.group, (first + count) // scheme.group)
    if scheme.group == padded(weight.inputs):  # a whole row, which is now shorter
        scheme = replace(scheme, group=padded(count))
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    piece = pad_packed(scheme, weight.codes[:, first : first + count], weight.scales[:, groups], zeros)
    return replace(piece, global_scales=weight.global_scales)
