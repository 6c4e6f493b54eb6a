"""Compiles every kernel that a model uses for a GPU that need not be there, and prints each one's shared memory.

The model's second layer is given experts.

python tests/kernels/compile_for_gpu.py CAPABILITY DTYPE SHAPE
"""

import dataclasses
import sys
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from batonserve.engine.plan import make_plan
from batonserve.engine.runner import Runner
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.blocks import BlockCopier
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.torch_backend import TorchBackend
from batonserve.models.config import Experts
from batonserve.models.decoder import Decoder
from batonserve.models.routes import RouteLayout
from batonserve.models.weights import DummyWeights
from batonserve.settings import make_settings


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
        Runner(model, kernels, padded=True).warm_up(plan.block_shape)
        kernels.join_columns(backend.empty((2, 1, 64), dtype), backend.empty((1, 128), dtype))
        pool = backend.empty((2, 2, 4096), "int32")
        BlockCopier(backend).copy(pool, pool, backend.empty((1, 2), "int32"))
    return list(compiled.values())


if __name__ == "__main__":
    for binary in compile_all(int(sys.argv[1]), sys.argv[2], sys.argv[3]):
        print(binary.name, binary.metadata.shared)
