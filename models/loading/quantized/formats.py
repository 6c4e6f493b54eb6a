"""The formats by name, and what a checkpoint's `quantization_config` says that it holds."""

from dataclasses import dataclass, field
from typing import Literal

from batonserve.kernels.packing import MXFP4, SPAN, Scheme

CHECKPOINT_VERSION = 1
"""Checkpoints name their format, so a change to an entry of `FORMATS` needs a new version."""
EMBEDDING = "model.embed_tokens.weight"
UNEMBEDDING = "lm_head.weight"


@dataclass(frozen=True)
class Format:
    dense: Scheme | None
    """None leaves all but the experts as they are."""
    experts: Scheme | None = None
    """If theirs is another."""
    calibrated: bool = False
    smoothed: bool = False

    @property
    def unembedding(self) -> Scheme | None:
        """For one that is not tied. Beside rounded weights, it would be much of what a small step reads."""
        return Scheme("int8") if self.dense and not self.dense.activations else None

    def scheme(self, name: str) -> Scheme | None:
        if name == UNEMBEDDING and self.unembedding:
            return self.unembedding
        return self.experts if self.experts and ".experts." in name else self.dense


BLOCK_FP8, QUADS = Scheme("float8", SPAN, "float8"), Scheme("int2", 64)
FORMATS = {
    "wint8": Format(Scheme("int8")),
    "wint4": Format(Scheme("int4", SPAN)),
    "block_wise_fp8": Format(BLOCK_FP8),
    "w8a8": Format(Scheme("int8", 0, "int8"), calibrated=True, smoothed=True),
    "w4a8": Format(Scheme("int4", SPAN, "int8", rotated=True), calibrated=True, smoothed=True),
    "wint2": Format(Scheme("int8"), QUADS, calibrated=True),
    "mxfp4": Format(None, MXFP4),
}
STORED_AS = {
    "block_wise_fp8": ("block_wise_fp8", "fp8", "modelopt"),
    "fbgemm_fp8": ("fp8",),
    "compressed_tensors": ("compressed_tensors", "fp8"),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mixed"),
    "moe_wna16": ("awq", "gptq"),
}
"""For a value of --quantization, the checkpoints that agree with it, where those do not just have its name."""


@dataclass(frozen=True)
class Stored:
    """Its fields are part of the model's fingerprint, so a reader that needs more has a subclass."""

    method: Literal["baton", "gptq", "awq", "fp8", "compressed-tensors", "modelopt", "mxfp4", "gguf"]
    format: str
    """As --quantization names it."""
    bits: int = 0
    group: int = 0
    zero_offset: int = 0
    """What GPTQ's first format took off its zeros."""
    nearest: str | None = field(default=None, compare=False)
    """The entry of `FORMATS` that dummy weights take in its place."""
