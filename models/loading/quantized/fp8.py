"""FP8 checkpoints, as DeepSeek, Qwen, AutoFP8 and FBGEMM write them. Other producers have the same tensors."""

from dataclasses import replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.packing import SPAN, Packed, padded
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized.formats import BLOCK_FP8, Stored
from batonserve.models.loading.quantized.tensors import MatrixTensors, pad_packed

STORED = Stored("fp8", "fp8", nearest="block_wise_fp8")


def read_config(raw: Json) -> Stored:
    check_blocks(raw.get("weight_block_size"))
    if raw.get("fmt") not in (None, "e4m3", "float8_e4m3fn"):
        raise BatonError(f"FP8 weights must be E4M3, and quantization_config has the fmt {raw['fmt']!r}.")
    return STORED


def check_blocks(size: list[int] | None) -> None:
    if size and list(size) != [SPAN, SPAN]:
        raise BatonError(f"FP8 blocks must be {SPAN} by {SPAN}, not {size}.")


def read_matrix(tensors: MatrixTensors, _: Stored) -> Packed:
    """Scales for the whole, for rows or for blocks. Those of activations are found anew for each token."""
    codes = tensors.float8("weight", tensors.inputs)
    kind = "weight_scale_inv" if tensors.has("weight_scale_inv") else "weight_scale"
    bands = padded(tensors.outputs) // SPAN
    spans = padded(tensors.inputs) // SPAN
    shape = tensors.shape(kind)
    if shape in ((), (1,), (1, 1)):
        return pad_packed(BLOCK_FP8, codes, tensors.row_scales(kind).repeat(spans, 1), None)
    if shape in ((tensors.outputs,), (tensors.outputs, 1)):  # a GPU applies global scales once, and others to each span
        unscaled = pad_packed(BLOCK_FP8, codes, np.ones((len(codes), spans), np.float32), None)
        return replace(unscaled, global_scales=tensors.row_scales(kind)[:, 0])
    if shape != (bands, 1, spans, 1):  # as ModelOpt has them
        shape = bands, spans
    blocks = tensors.stored(kind, None, *shape).reshape(bands, spans)
    return pad_packed(BLOCK_FP8, codes, tensors.finite(kind, blocks[tensors.rows // SPAN]), None)
