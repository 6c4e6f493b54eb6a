"""Measures the host memory and the reads of one rank of four, as it loads a generated checkpoint from a cold disk.

It prints a line of JSON for a host's first process, which hashes the weights, and one for a later process.
The CPU kernels lay each matrix out and then drop it, as though a device had taken it.

python tests/models/loading/measure_loading.py {bfloat16,fp8} LAYERS
"""

import json
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from batonserve.engine.builder import open_model
from batonserve.engine.config import make_engine_config
from batonserve.kernels.cpu.kernel_set import CpuKernels
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor, convert, nbytes
from batonserve.kernels.torch_backend import TorchBackend
from batonserve.models.decoder import Decoder
from batonserve.models.loading.checkpoint import write_safetensors
from batonserve.models.shard import Ranks
from batonserve.settings import make_settings

HIDDEN, INNER, VOCABULARY, RANKS = 2048, 5376, 512, 4
MATRICES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
MATRICES |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}


def generate(folder, format, layers):
    """A Llama with a file for each layer."""
    random = np.random.default_rng(0)

    def values(*shape):
        return np.resize(convert(random.normal(0, 0.02, 4099), "bfloat16"), shape)

    layer = {f"{name}_layernorm.weight": values(HIDDEN) for name in ("input", "post_attention")}
    for name, (outputs, inputs) in MATRICES.items():
        if format == "fp8":
            layer[f"{name}.weight"] = random.integers(127, size=(outputs, inputs), dtype=np.uint8)
            layer[f"{name}.weight_scale_inv"] = np.full((outputs // 128, inputs // 128), 1e-4, np.float32)
        else:
            layer[f"{name}.weight"] = values(outputs, inputs)
    for index in range(layers):
        tensors = {f"model.layers.{index}.{name}": array for name, array in layer.items()}
        write_safetensors(folder / f"model-{index}.safetensors", tensors)
    rest = {f"{name}.weight": values(VOCABULARY, HIDDEN) for name in ("model.embed_tokens", "lm_head")}
    write_safetensors(folder / "model-rest.safetensors", rest | {"model.norm.weight": values(HIDDEN)})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": 16,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 64,
        "quantization_config": {"quant_method": "fp8"} if format == "fp8" else None,
    }
    (folder / "config.json").write_text(json.dumps(config))


def evict(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class DeviceLikeBackend(TorchBackend):
    """Its tensors are not on the heap, where each that is dropped would leave a hole that still counts as resident."""

    def empty(self, shape, dtype):
        memory = np.frombuffer(mmap.mmap(-1, nbytes(shape, dtype) + 1), np.uint8)
        return Tensor.over(memory).view(shape, dtype)


class DroppingKernels(CpuKernels):
    def matrix(self, weight, bias=None):
        return self._dropped(super().matrix(weight, bias))

    def packed_matrix(self, weight, experts, upload):
        return self._dropped(super().packed_matrix(weight, experts, upload))

    def _dropped(self, matrix):
        return Matrix(self.backend.empty((0,), "uint8"), matrix.outputs, matrix.inputs)


def counter(file, name):
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


def load(folder):
    options = {"device": "cpu", "dtype": "bfloat16", "max_num_batched_tokens": 16, "num_gpu_blocks_override": 8}
    settings = make_settings(model=folder, tensor_parallel_size=RANKS, **options)
    engine_config = make_engine_config(settings).for_rank("decode", 1)
    kernels = DroppingKernels(DeviceLikeBackend("cpu"), engine_config.dimensions)
    Path("/proc/self/clear_refs").write_text("5")  # which starts the peak anew
    resident = counter("status", "VmRSS")
    read = counter("io", "read_bytes")
    weights = open_model(engine_config, kernels).weights.weights
    Decoder(engine_config.source.config, kernels, weights, Ranks(kernels, engine_config.shard))
    return {
        "checkpoint_mb": round(sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6),
        "peak_rss_rise_mb": round((counter("status", "VmHWM") - resident) * 1024 / 1e6),
        "read_mb": round((counter("io", "read_bytes") - read) / 1e6),
        "digest": weights.fingerprint[:12],
    }


def measure(format, layers):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        generate(folder, format, layers)
        time.sleep(2)  # the hash of files that have only just been written is not remembered
        for process in ("first", "later"):
            evict(folder)
            command = [sys.executable, __file__, "load", folder]
            result = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": scratch})
            print(json.dumps({"process": process} | json.loads(result)), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "load":
        print(json.dumps(load(sys.argv[2])))
    else:
        measure(sys.argv[1], int(sys.argv[2]))
