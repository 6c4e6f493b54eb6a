"""The interpreter accepts programs that the compiler refuses, and knows nothing of a card's memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from served import ENVIRONMENT

ROOT = Path(__file__).parents[2]
GPU_TRITON = Path(sys.prefix) / "gpu-triton"
"""Where scripts/test installs the Triton of torch's CUDA build. Beside its CPU build, pip picks the newest."""
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_COLUMNS = {100: 512}
NOT_KERNELS = {"list_work", "share_out"}
"""Parts of kernels, which await the inputs for them."""


def kernels_in(folder):
    sources = "".join(path.read_text() for path in (ROOT / folder).rglob("*.py"))
    return (
        set(re.findall(r"^def ([a-z]\w*)\([^)]*\bCHAINED: [tg]l.constexpr,?\s*\)", sources, re.MULTILINE)) - NOT_KERNELS
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_and_fits(capability, tmp_path):
    assert GPU_TRITON.exists(), "scripts/test -m slow installs it"
    shared_bytes = SHARED_KIB[capability] * 1024
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability), str(shared_bytes)]
    environment = ENVIRONMENT | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([str(GPU_TRITON), str(ROOT / "src")]),
        "XDG_CACHE_HOME": str(tmp_path),  # without the user's own tiles
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    launched = [kernel for kernel in kernels if kernel["launched"]]
    hoppers_own = {"linear_tma", "float8_linear"} | kernels_in("kernels/gpu/hopper")
    expected = kernels_in("kernels/gpu") - (set() if capability == 90 else hoppers_own)
    assert {kernel["kernel"] for kernel in launched if kernel["whole"]} == expected
    assert [kernel for kernel in launched if kernel["shared"] > shared_bytes] == []
    assert [kernel for kernel in launched if kernel["tensor"] > TENSOR_COLUMNS.get(capability, 0)] == []
    if capability == 90:  # its tiles were chosen by timing them, so none may give way to a smaller one
        assert [kernel for kernel in kernels if kernel["shared"] > shared_bytes] == []
