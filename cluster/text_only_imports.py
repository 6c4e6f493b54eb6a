"""Keeps torch out of the processes that only handle text."""

import importlib
import logging
import sys


def import_transformers_without_torch() -> None:
    """transformers imports torch with any tokenizer, if it finds it at its own import. That costs seconds and memory.

    Afterwards it offers no models in this process. So call this only in a process that is Baton's alone.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    log = logging.getLogger("transformers")
    sys.modules["torch"] = None  # type: ignore[assignment]  # which is how Python marks a module as absent
    log.disabled = True  # it would advise installing torch
    try:
        importlib.import_module("transformers")
    finally:
        log.disabled = False
        del sys.modules["torch"]
