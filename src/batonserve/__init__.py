"""Baton serves language models so that an answer never depends on what the cluster is doing."""

from typing import TYPE_CHECKING

from batonserve.errors import BatonError, RequestError
from batonserve.pooling_params import PoolingParams
from batonserve.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from batonserve.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BatonError",
    "PoolingParams",
    "RequestError",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
]


def __getattr__(name: str) -> object:
    """`LLM` brings in the tokenizer's libraries, which workers do without."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batonserve.llm import LLM

    return LLM
