"""One kernel set with small dimensions, fed and read as float64 arrays."""

import os

import numpy as np
import pytest

from batonserve.kernels.backend import backend_class
from batonserve.kernels.cpu.kernel_set import CpuKernels
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import convert

BACKEND = os.environ["BATON_TEST_BACKEND"]
HAS_GPU = bool(backend_class(BACKEND).gpu_count())
TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1e-2}

ON_GPU = pytest.param(("triton", "bfloat16"), marks=pytest.mark.gpu, id="triton-bfloat16")
CPU_SETS = [pytest.param(("cpu", dtype), id=f"cpu-{dtype}") for dtype in ("float32", "bfloat16")]
TRITON_SETS = [pytest.param(("triton", dtype), id=f"triton-{dtype}") for dtype in ("float32", "float16")]
ALL_SETS = [*CPU_SETS, *TRITON_SETS, ON_GPU]
# The interpreter multiplies with numpy, whose order of summation is not the GPU's.
EXACT_SETS = [*CPU_SETS, *(pytest.param(*p.values, marks=pytest.mark.gpu, id=p.id) for p in TRITON_SETS), ON_GPU]


class Rig:
    def __init__(self, kind, segment=None, **sizes):
        self.name, self.dtype = kind
        defaults = {"heads": 6, "kv_heads": 2, "head_size": 32, "vocabulary": 100, "block_size": 16}
        limits = {"max_rows": 256, "max_seqs": 8, "max_length": 256}
        self.dimensions = Dimensions(dtype=self.dtype, **defaults | limits | sizes)
        self.backend = backend_class(BACKEND)("cuda" if self.name == "triton" and HAS_GPU else "cpu")
        if self.name == "cpu":
            self.kernels = CpuKernels(self.backend, self.dimensions)
        else:
            self.kernels = TritonKernels(self.backend, self.dimensions, *([segment] if segment else []))
        self.random = np.random.default_rng(0)

    def values(self, *shape, scale=1.0):
        """Random values that the rig's type holds exactly."""
        return convert(convert(self.random.normal(0, scale, shape), self.dtype), "float32").astype(np.float64)

    def put(self, array):
        return self.backend.upload(convert(array, self.dtype))

    def ints(self, array):
        return self.backend.upload(np.asarray(array, np.int32))

    def poison(self, *shape):
        return self.put(np.full(shape, np.nan))

    def get(self, tensor):
        return convert(self.backend.download(tensor), "float32").astype(np.float64)

    def batch(self, chunks, padding=0, tokens=None):
        """`chunks` has (start, count, block table) for each sequence."""
        layout = self.kernels.layout
        starts, counts = (np.array([chunk[i] for chunk in chunks]) for i in range(2))
        words, rows = np.zeros(layout.words, np.int32), int(counts.sum())
        tables = [np.array(chunk[2], np.int32).tobytes() for chunk in chunks]
        layout.pack_rows(words, rows + padding, tokens or [0] * rows, starts, counts, tables)
        return layout.batch(self.backend.upload(words), rows + padding, bool(counts.max() > 1))

    def assert_close(self, found, expected):
        assert np.linalg.norm(found - expected) <= TOLERANCE[self.dtype] * np.linalg.norm(expected)
