"""AWQ checkpoints, as AutoAWQ writes them. The last axis of each tensor is the outputs, eight to a word."""

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import SPAN, Packed, Scheme, padded
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import GROUPS, MatrixTensors, pad_packed

_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where each of a word's eight outputs is."""


def read_config(raw: Json) -> Stored:
    bits = raw.get("bits", 4)
    group = raw.get("group_size", SPAN)
    packing = str(raw.get("version") or "").lower()
    if packing not in ("", "gemm"):
        raise BatonError(f"AWQ checkpoints packed as {packing!r} are not supported.")
    if bits != 4 or group not in (-1, *GROUPS):
        raise BatonError(f"AWQ with {bits} bits in groups of {group} is not supported.")
    if raw.get("lm_head") or raw.get("dynamic"):
        raise BatonError("AWQ checkpoints with a quantised lm_head or `dynamic` rules are not supported.")
    return Stored("awq", "awq", bits, max(group, 0), nearest="wint4")


def read_matrix(tensors: MatrixTensors, stored: Stored) -> Packed:
    nibbles = tensors.rows // 8 * 8 + _NIBBLES[tensors.rows % 8]
    shifts = (nibbles % 2 * 4).astype(np.uint8)

    def by_output(kind: str, height: int) -> np.ndarray:
        words = tensors.stored(kind, np.int32, height, tensors.outputs // 8)
        return (words.view(np.uint8).take(nibbles // 2, 1) >> shifts & 15).T

    group = stored.group or padded(tensors.inputs)
    groups = -(-tensors.inputs // group)
    scales = tensors.finite("scales", tensors.stored("scales", None, groups, tensors.outputs).T[tensors.rows])
    return pad_packed(Scheme("int4", group), by_output("qweight", tensors.inputs), scales, by_output("qzeros", groups))
