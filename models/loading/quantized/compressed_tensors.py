"""Checkpoints of the compressed-tensors library, which llm-compressor writes.

`config_groups` says which formats there are, and a matrix's own tensors say which of them it has. So `targets` and
`ignore` hold without being read, under whatever names the library knew the modules.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import MXFP4, NVFP4, Packed, Scheme, padded
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized import fp8
from batonserve.models.loading.quantized.float4 import read_mxfp4, read_nvfp4
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import GROUPS, MatrixTensors, fields, in_group_order, pad_packed

Kind = Literal["fp8", "w8a8", "packed", "nvfp4", "mxfp4"]
_FORMATS: dict[Kind, tuple[str, ...]] = {
    "fp8": ("float-quantized", "naive-quantized"),
    "w8a8": ("int-quantized", "naive-quantized"),
    "packed": ("pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}
"""The library's names for how each kind may be stored."""
_MIXED = "mixed-precision"
_W8A8 = Scheme("int8", 0, "int8")


@dataclass(frozen=True, order=True)
class ConfigGroup:
    kind: Kind
    bits: int
    group: int = 0
    """Of packed integers. 0 is a whole row."""
    symmetric: bool = True


@dataclass(frozen=True)
class CompressedTensors(Stored):
    config_groups: tuple[ConfigGroup, ...] = ()


def read_config(raw: Json) -> Stored | None:
    """None if no weight is quantised, as when only the KV cache was calibrated."""
    sparsity = (raw.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":  # which stores its zeros like any other weight
        raise _refusal(f"a sparsity_config in the format {sparsity!r}")
    for key in ("transform_config", "moe_sparsity_config"):
        if raw.get(key):
            raise _refusal(f"a {key}")
    format = raw.get("format")
    described = raw.get("config_groups") or {}
    groups = sorted({group for name in described if (group := _read_group(name, described[name], format))})
    if format == "float-quantized" and all(group.kind == "fp8" for group in groups):
        return fp8.STORED
    if not groups and any(format in formats for formats in (*_FORMATS.values(), (_MIXED,))):
        raise _refusal(f"the format {format!r} and no config_groups")
    if not groups:
        return None
    narrowest = min(groups, key=lambda group: group.bits)
    nearest = {"fp8": "block_wise_fp8", "w8a8": "w8a8"}.get(narrowest.kind, f"wint{narrowest.bits}")
    return CompressedTensors("compressed-tensors", "compressed_tensors", nearest=nearest, config_groups=tuple(groups))


def _read_group(name: str, raw: Json, outer_format: str | None) -> ConfigGroup | None:
    if not isinstance(raw, dict):
        raise _refusal(f"the preset {name} in the place of a config group")
    weights = raw.get("weights")
    inputs = raw.get("input_activations")
    if raw.get("output_activations"):
        raise _refusal(f"output_activations in {name}")
    if not weights:
        if inputs:
            raise _refusal(f"input_activations without weights in {name}")
        return None
    group = _read_weights(name, weights, inputs)
    format = raw.get("format") or outer_format
    if format not in (*_FORMATS[group.kind], _MIXED):
        raise _refusal(f"the format {format!r} for the {_number_type(weights)} weights of {name}")
    return group


def _read_weights(name: str, weights: Json, inputs: Json | None) -> ConfigGroup:
    """The activations of a float4 group are not rounded, so it does not matter how they would have been."""
    number_type = _number_type(weights)
    size = max(weights.get("group_size") or 0, 0)
    strategy = weights.get("strategy") or ("group" if size else "channel")
    symmetric = bool(weights.get("symmetric", True))
    inputs_type = inputs and _number_type(inputs)
    if weights.get("dynamic"):
        raise _refusal(f"dynamic weights in {name}")
    if number_type == "float4" and symmetric and size in (NVFP4.group, MXFP4.group):
        return ConfigGroup("nvfp4" if size == NVFP4.group else "mxfp4", 4)
    if number_type == "float8" and symmetric and not size and inputs_type in (None, "float8"):
        fp8.check_blocks(weights.get("block_structure"))
        return ConfigGroup("fp8", 8)
    if number_type == inputs_type == "int8" and symmetric and strategy in ("tensor", "channel"):
        return ConfigGroup("w8a8", 8)
    if number_type in ("int4", "int8") and not inputs and (strategy == "channel" or size in GROUPS):
        return ConfigGroup("packed", weights.get("num_bits", 8), size, symmetric)
    what = f"{'' if symmetric else 'asymmetric '}{number_type} weights by {strategy}"
    what += f" of {size}" if size else ""
    what += f", with {inputs_type} activations," if inputs else ""
    raise _refusal(f"{what} in {name}")


def _number_type(arguments: Json) -> str:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"


def _refusal(what: str) -> BatonError:
    return BatonError(f"This compressed-tensors checkpoint has {what}, which is not supported.")


def read_matrix(tensors: MatrixTensors, stored: Stored) -> Packed:
    assert isinstance(stored, CompressedTensors)
    kind = _kind_of(tensors)
    groups = [group for group in stored.config_groups if group.kind == kind]
    if not groups:
        raise BatonError(f"{tensors.stem} is stored as {_FORMATS[kind][0]}, and none of the config_groups is.")
    if kind == "fp8":
        return fp8.read_matrix(tensors, stored)
    if kind == "w8a8":
        codes = tensors.codes("weight", np.int8, tensors.inputs)
        return pad_packed(_W8A8, codes, tensors.row_scales("weight_scale"), None)
    if kind == "mxfp4":
        return read_mxfp4(tensors)
    if kind == "nvfp4":
        divisors = tensors.row_scales("weight_global_scale")
        if divisors.min() < np.finfo(np.float32).tiny:
            raise tensors.error("weight_global_scale", "must be above 0")
        return read_nvfp4(tensors, "weight_packed", 1 / divisors)
    # If none fits, the first one names what is wrong.
    return _read_packed(tensors, next((group for group in groups if _fits(tensors, group)), groups[0]))


def _kind_of(tensors: MatrixTensors) -> Kind:
    if (weight := tensors.get("weight")) is not None:
        return "w8a8" if weight.dtype == np.int8 else "fp8"
    if (packed := tensors.get("weight_packed")) is None:
        raise BatonError(f"The checkpoint has no tensor {tensors.stem}.weight or {tensors.stem}.weight_packed.")
    if packed.dtype == np.int32:
        return "packed"
    is_nvfp4 = tensors.shape("weight_scale")[-1:] == (tensors.inputs // NVFP4.group,)
    return "nvfp4" if is_nvfp4 else "mxfp4"


def _widths(tensors: MatrixTensors, group: ConfigGroup) -> tuple[int, int]:
    """A row's words and scales."""
    return -(-tensors.inputs * group.bits // 32), -(-tensors.inputs // (group.group or tensors.inputs))


def _fits(tensors: MatrixTensors, group: ConfigGroup) -> bool:
    widths = tensors.shape("weight_packed")[-1:] + tensors.shape("weight_scale")[-1:]
    return widths == _widths(tensors, group) and group.symmetric != tensors.has("weight_zero_point")


def _read_packed(tensors: MatrixTensors, group: ConfigGroup) -> Packed:
    """Codes and zeros are stored without a sign, as their values plus half of their range."""
    words, groups = _widths(tensors, group)
    codes = fields(tensors.codes("weight_packed", np.int32, words), group.bits)[:, : tensors.inputs]
    scales = tensors.reals("weight_scale", groups)
    half_range = 2 ** (group.bits - 1)
    zeros = np.full(scales.shape, half_range) if group.symmetric else _read_zeros(tensors, group.bits, groups)
    size = group.group or padded(tensors.inputs)
    if group.bits == 4:
        packed = pad_packed(Scheme("int4", size), codes, scales, zeros)
    elif group.symmetric:
        packed = pad_packed(Scheme("int8", group.group), (codes ^ 128).view(np.int8), scales, None)
    else:
        packed = pad_packed(Scheme("int8", size), (codes ^ 128).view(np.int8), scales, zeros - half_range)
    return in_group_order(tensors, "weight_g_idx", packed)


def _read_zeros(tensors: MatrixTensors, bits: int, groups: int) -> np.ndarray:
    """A word has those of several outputs."""
    each = 32 // bits
    words = tensors.stored("weight_zero_point", np.int32, -(-tensors.outputs // each), groups)
    return words[tensors.rows // each] >> (tensors.rows % each * bits)[:, None] & 2**bits - 1
