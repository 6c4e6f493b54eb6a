"""Compiles every kernel that a model uses for a GPU that need not be there, and prints each one's shared memory.

The model's second layer is given experts. Each quantised product is compiled once for each of its tiles.

python tests/kernels/compile_for_gpu.py CAPABILITY DTYPE SHAPE
"""

import dataclasses
import functools
import sys
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from batonserve.engine.plan import make_plan
from batonserve.engine.runner import Runner
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu.blocks import BlockCopier
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.packing import Scheme
from batonserve.kernels.torch_backend import TorchBackend
from batonserve.models.adapters import AdapterSlots
from batonserve.models.decoder import Decoder
from batonserve.models.quantized.formats import BLOCK_FP8, FORMATS
from batonserve.models.quantized.rounding import quantize
from batonserve.models.routes import RouteLayout
from batonserve.models.shard import Shard
from batonserve.models.traits import Experts
from batonserve.models.weights import DummyWeights
from batonserve.settings import make_settings

SCHEMES = [*(format.experts or format.dense for format in FORMATS.values()), Scheme("int4", 16, fractional=True)]


def quantised(backend, dimensions):
    for kv, schemes in (("int8", [s for s in SCHEMES if s.codes != "float8"]), ("float8", [BLOCK_FP8])):
        if kv == "float8" and backend.card().capability < (8, 9):
            continue
        kernels = TritonKernels(backend, dimensions := dataclasses.replace(dimensions, kv_codes=kv))
        empty = functools.partial(backend.zeros, dtype=dimensions.dtype)
        batch, qkv = kernels.layout.batch(backend.zeros((kernels.layout.words,), "int32"), 16, True), empty((16, 6144))
        cache = backend.zeros((1, *dimensions.block_shape), kv)
        kernels.rope_store(qkv, None, 0.0, backend.zeros((1, 128), "float32"), batch, cache)
        kernels.attention(qkv, cache, batch, empty((16, 4096)))
        groups = Groups(backend.zeros((2,), "int32"), backend.zeros((2, 512), "int32"))
        for scheme in schemes:
            packed = quantize(np.ones((256, 1024), np.float32), scheme)
            if scheme.activations == "int8":
                packed = dataclasses.replace(packed, smoothing=np.ones((2, 1024), np.float32))
            dense, stack = (kernels.packed_matrix(packed, experts, backend.upload) for experts in (1, 2))
            kernels.linear(empty((1, 1024)), dense, empty((1, 256)))
            if scheme.codes == "float8":
                kernels.gated_linear(empty((512, 1024)), dense, qkv, empty((512, 128)))
            kernels.grouped_linear(empty((512, 1024)), stack, groups, empty((512, 2, 64)))


def unusual(kernels, config):
    """What only some architectures use, and adapters."""
    experts = Experts(60, 4, 256, (1,), None, shared=4, gated=True)
    sizes = {"layers": 2, "intermediate": 1024, "vocabulary": 1024, "experts": experts}
    traits = {"windows": (4096, 0), "attention_cap": 50.0, "logits_cap": 30.0, "rope_axes": (0,) * 64}
    config = dataclasses.replace(config, **sizes, **traits, gelu=True, centred=True, offset_gains=True)
    model = Decoder(config, kernels, DummyWeights(kernels, 0), adapters=AdapterSlots(config, kernels, Shard(), 8, 16))
    words, zeros = kernels.backend.zeros((kernels.layout.words,), "int32"), kernels.backend.zeros
    model.rehearse(
        kernels.layout.batch(words, 16, True), words, zeros((1, *kernels.dimensions.block_shape), "bfloat16")
    )
    model.head(words[:1])
    kernels.overlay(model.logits, words, model.logits)


def compile_all(capability, dtype, shape):
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def compile_only(kernel, grid):
        def launch(*args, **options):
            binary = kernel.run(*args, grid=grid, warmup=True, **options)
            compiled[binary.hash] = binary

        return launch

    backend = TorchBackend("cpu")
    backend.card = lambda: Card("absent", divmod(capability, 10), 132, 0)
    backend.matmul = lambda *_: None
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 1024, "block_size": 64}
    plan = make_plan(make_settings(model=shape, load_format="dummy", device="cpu", dtype=dtype, **sizes))
    with mock.patch.object(triton.JITFunction, "__getitem__", compile_only):
        kernels = TritonKernels(backend, plan.dimensions)
        experts = Experts(64, 6, 1536, (1,), 1e-12, shared=2, biased=True, wide_router=True)
        config, routes = (
            dataclasses.replace(plan.source.config, layers=2, experts=experts),
            RouteLayout(experts, plan.dimensions),
        )
        model = Decoder(config, kernels, DummyWeights(kernels, 0), routes=routes)
        Runner(model, kernels, padded=True).warm_up()
        kernels.join_columns(backend.empty((2, 1, 64), dtype), backend.empty((1, 128), dtype))
        unusual(kernels, plan.source.config)
        quantised(backend, plan.dimensions)
        pool = backend.empty((2, 2, 4096), "int32")
        BlockCopier(backend).copy(pool, pool, backend.empty((1, 2), "int32"))
    return list(compiled.values())


if __name__ == "__main__":
    for binary in compile_all(int(sys.argv[1]), sys.argv[2], sys.argv[3]):
        print(binary.name, binary.metadata.shared)
