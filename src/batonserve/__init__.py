"""Baton serves language models so that an answer never depends on what the cluster is doing."""

import importlib
from typing import TYPE_CHECKING

from batonserve.errors import BatonError, RequestError
from batonserve.pooling_params import PoolingParams
from batonserve.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from batonserve.cluster.weights.trainer_client import TrainerClient
    from batonserve.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BatonError",
    "PoolingParams",
    "RequestError",
    "SamplingParams",
    "StructuredOutputsParams",
    "TrainerClient",
    "__version__",
]
_IMPORTED_ON_USE = {"LLM": "batonserve.llm", "TrainerClient": "batonserve.cluster.weights.trainer_client"}


def __getattr__(name: str) -> object:
    """These bring in libraries that other processes do without."""
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
