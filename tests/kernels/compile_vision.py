"""Compiles the image encoder's kernels, in ERNIE's shape, for an absent GPU, and prints each one's shared memory.

python tests/kernels/compile_vision.py CAPABILITY DTYPE
"""

import sys
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.vision import TritonVision
from batonserve.kernels.tensor import Tensor


def compile_only(kernel, grid):
    def launch(*args, **options):
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        print(binary.name, binary.metadata.shared)

    return launch


def tensor(*shape, dtype=None):
    return Tensor(0, shape, dtype or sys.argv[2], None)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target))
    vision = TritonVision(mock.Mock(device="cpu", card=lambda: Card("absent", divmod(capability, 10), 132, 0)))
    x, qkv, vector = tensor(4, 1280), tensor(4, 3840), tensor(1280)
    with mock.patch.object(triton.JITFunction, "__getitem__", compile_only):
        vision.shade(tensor(4, 588, dtype="uint8"), tensor(3, 256), tensor(4, 588))
        for update in (x, None):
            vision.layer_norm(x, update, vector, vector, 1e-6, x)
        for kind in ("erf", "tanh", "quick"):
            vision.activate(x, kind)
        vision.rotate(qkv, tensor(4, 80, dtype="float32"), 16)
        vision.attention(qkv, 0, 16, x)
