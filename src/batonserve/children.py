"""Runs one of Baton's modules in a process of its own."""

import os
import subprocess
import sys
from typing import Any


def start_module(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """The child finds its imports where this process does. `options` are `Popen`'s, but `env` only adds."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
    environment |= options.pop("env", {})
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], env=environment, **options)
