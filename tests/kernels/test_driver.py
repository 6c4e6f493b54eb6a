"""What Baton checks and sets before it uses NVIDIA's libraries."""

import os
import subprocess
import sys

import pytest
from rig import BACKEND
from served import BATON, ENVIRONMENT

from batonserve import BatonError
from batonserve.cluster.local.processes import free_port
from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import backend_class, count_gpus
from batonserve.kernels.nccl import configure_nccl

BOTH_VERSIONS = "is built for CUDA 13.0, and the NVIDIA driver supports only CUDA 12.4"
OLD_DRIVER = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
"""


def test_an_old_driver_ends_serve_and_llm_before_anything_starts(tmp_path):
    compiling = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiling, input=OLD_DRIVER, text=True, check=True)
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_cuda.so").touch()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError('torch was imported')")
    (tmp_path / "torch/version.py").write_text("cuda = '13.0'")
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{tmp_path}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}

    def run(*command):
        return subprocess.run(command, env=ENVIRONMENT | paths, capture_output=True, text=True, timeout=200)

    served = run(*BATON, "serve", "toy", "--load-format", "dummy", "--port", str(free_port()))
    assert served.returncode == 1 and BOTH_VERSIONS in served.stderr and served.stderr.count("\n") == 1
    assert "Ray" not in served.stdout
    offline = run(sys.executable, "-c", "from batonserve import LLM; LLM('toy', load_format='dummy')")
    assert BOTH_VERSIONS in offline.stderr.splitlines()[-1]


def test_a_worker_refuses_an_old_driver_and_takes_one_of_the_same_major_version(monkeypatch):
    backend = backend_class(BACKEND)
    assert bool(backend.cuda_version()) or not backend.gpu_count()
    monkeypatch.setattr(cuda_driver, "version", lambda: (12, 4))
    monkeypatch.setattr(cuda_driver, "count", lambda: 1)
    monkeypatch.setattr("runpy.run_path", lambda _: {"cuda": backend.cuda_version()})
    monkeypatch.setattr(backend, "cuda_version", staticmethod(lambda: "13.0"))
    for use in (lambda: backend("cuda"), lambda: count_gpus(BACKEND)):
        with pytest.raises(BatonError, match=f"This {BACKEND} {BOTH_VERSIONS}"):
            use()
    assert backend("cpu").device == "cpu"
    for built_for in ("12.9", "11.8", None):
        monkeypatch.setattr(backend, "cuda_version", staticmethod(lambda built_for=built_for: built_for))
        assert count_gpus(BACKEND) in (1, backend.gpu_count())


@pytest.mark.parametrize(
    ("variable", "file", "expected"),
    [(None, "", "0"), (None, "#NCCL_NVLS_ENABLE=1", "0"), ("1", "", "1"), (None, "A=1\nNCCL_NVLS_ENABLE=1", None)],
)
def test_multicast_is_off_unless_the_operator_has_chosen(monkeypatch, tmp_path, variable, file, expected):
    (tmp_path / ".nccl.conf").write_text(file)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)} | ({"NCCL_NVLS_ENABLE": variable} if variable else {}))
    configure_nccl()
    assert os.environ.get("NCCL_NVLS_ENABLE") == expected
