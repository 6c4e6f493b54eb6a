"""Baton's defaults for NCCL."""

import os
import re
from contextlib import suppress
from pathlib import Path

_MULTICAST = "NCCL_NVLS_ENABLE"


def configure_nccl() -> None:
    """Turn NVLink multicast off, unless the operator has chosen.

    It speeds up sums, of which Baton makes none across ranks, and NCCL fails on a host that cannot bind it.
    """
    if not _in_a_config_file(_MULTICAST):
        os.environ.setdefault(_MULTICAST, "0")


def _in_a_config_file(name: str) -> bool:
    """NCCL lets the environment override its files."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(rf"^{name}=", Path(path).read_text(errors="replace"), re.MULTILINE):
                return True
    return False
