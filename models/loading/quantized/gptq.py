"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them. The last axis of each tensor is the outputs."""

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import SPAN, Packed, Scheme, padded
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import GROUPS, MatrixTensors, fields, in_group_order, pad_packed


def read_config(raw: Json) -> Stored:
    bits = raw.get("bits", 4)
    group = raw.get("group_size", SPAN)
    packing = str(_packing(raw)).lower()
    if packing not in ("", "gptq", "gptq_v2"):
        raise BatonError(f"GPTQ checkpoints packed as {packing!r} are not supported.")
    if bits not in (4, 8) or group not in (-1, *GROUPS):
        raise BatonError(f"GPTQ with {bits} bits in groups of {group} is not supported.")
    if raw.get("lm_head"):
        raise BatonError("GPTQ checkpoints with a quantised lm_head are not supported.")
    for pattern, changes in (raw.get("dynamic") or {}).items():
        if changes and not pattern.startswith("-:"):  # what a rule leaves out is known by its tensors
            raise BatonError(f"GPTQ's `dynamic` rules may only leave modules out, and {pattern!r} sets {changes}.")
    return Stored("gptq", "gptq", bits, max(group, 0), int(packing != "gptq_v2"), nearest=f"wint{bits}")


def read_matrix(tensors: MatrixTensors, stored: Stored) -> Packed:
    group = stored.group or padded(tensors.inputs)
    groups = -(-tensors.inputs // group)
    each = 32 // stored.bits
    words = tensors.stored("qweight", np.int32, tensors.inputs // each, tensors.outputs)
    codes = fields(words.T[tensors.rows], stored.bits)
    zeros = fields(tensors.stored("qzeros", np.int32, groups, tensors.outputs // each), stored.bits).T[tensors.rows]
    zeros = (zeros.astype(np.int32) + stored.zero_offset) % 2**stored.bits
    scales = tensors.finite("scales", tensors.stored("scales", None, groups, tensors.outputs).T[tensors.rows])
    if stored.bits == 8:
        packed = pad_packed(Scheme("int8", group), (codes ^ 128).view(np.int8), scales, zeros - 128)
    else:
        packed = pad_packed(Scheme("int4", group), codes, scales, zeros)
    return in_group_order(tensors, "g_idx", packed)


def _packing(raw: Json) -> object:
    """AutoGPTQ and GPTQModel have each of these keys in some release."""
    return "marlin" if raw.get("is_marlin_format") else raw.get("checkpoint_format") or raw.get("format") or ""
