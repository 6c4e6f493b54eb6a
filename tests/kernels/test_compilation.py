import subprocess
import sys
from pathlib import Path

import pytest
from served import ENVIRONMENT


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_memory"), [(90, 227 * 1024), (86, 99 * 1024)])
def test_every_kernel_compiles_and_fits(capability, shared_memory):
    """The interpreter accepts programs that the compiler refuses."""
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability), "bfloat16", "qwen3-8b"]
    result = subprocess.run(command, env=ENVIRONMENT | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [line.split() for line in result.stdout.splitlines()]
    assert {
        "linear",
        "prefill",
        "decode",
        "choose",
        "copy_blocks",
        "grouped_linear",
        "packed_linear",
        "shrink",
        "reshape",
        "expand",
    } <= {name for name, _ in kernels}
    assert not [(name, size) for name, size in kernels if int(size) > shared_memory]
