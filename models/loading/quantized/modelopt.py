"""Checkpoints of NVIDIA's Model Optimizer, in FP8, NVFP4 or both."""

from batonserve.errors import BatonError
from batonserve.kernels.packing import NVFP4, Packed
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized import fp8
from batonserve.models.loading.quantized.float4 import read_nvfp4
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import MatrixTensors

_FP8 = Stored("modelopt", "modelopt", nearest="block_wise_fp8")
_NVFP4 = Stored("modelopt", "modelopt_fp4", nearest="wint4")
_MIXED = Stored("modelopt", "modelopt_mixed", nearest="wint4")
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": _FP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def read_config(raw: Json) -> Stored | None:
    """hf_quant_config.json has its keys under "quantization", and config.json has them at the top.

    None if only the KV cache was calibrated.
    """
    options = raw.get("quantization") or raw
    if options.get("quant_algo") != "MIXED_PRECISION":
        return _read_algorithm(options)
    if not options.get("quantized_layers"):
        raise BatonError("ModelOpt's MIXED_PRECISION needs quantized_layers, which gives each module's quant_algo.")
    for of_module in options["quantized_layers"].values():
        _read_algorithm(of_module)
    return _MIXED


def _read_algorithm(options: Json) -> Stored | None:
    if "quant_algo" not in options:
        raise BatonError("The checkpoint is ModelOpt's, and its quantisation config has no quant_algo.")
    if options["quant_algo"] is None:
        return None
    stored = _ALGORITHMS.get(str(options["quant_algo"]).upper())
    if stored is None:
        raise BatonError(
            f"ModelOpt's quant_algo {options['quant_algo']} is not supported. {', '.join(_ALGORITHMS)} are."
        )
    if stored == _NVFP4 and options.get("group_size") not in (None, NVFP4.group):
        raise BatonError(f"NVFP4 must have a group_size of {NVFP4.group}, not {options['group_size']}.")
    return stored


def read_matrix(tensors: MatrixTensors, stored: Stored) -> Packed:
    if tensors.has("pre_quant_scale"):
        raise tensors.error("pre_quant_scale", "would scale the inputs, which is not supported")
    if stored == _NVFP4 or (stored == _MIXED and tensors.has("weight_scale_2")):
        return read_nvfp4(tensors, "weight", tensors.row_scales("weight_scale_2"))
    return fp8.read_matrix(tensors, stored)
