"""gpt-oss's checkpoints, whose experts are in MXFP4. By now each expert's matrices have tensors of their own."""

from batonserve.kernels.packing import Packed
from batonserve.models.config_json import Json
from batonserve.models.loading.quantized.float4 import read_mxfp4
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.loading.quantized.tensors import MatrixTensors


def read_config(_: Json) -> Stored:
    return Stored("mxfp4", "mxfp4", nearest="mxfp4")


def read_matrix(tensors: MatrixTensors, _: Stored) -> Packed:
    return read_mxfp4(tensors)
