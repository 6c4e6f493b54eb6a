"""The formats by name, and what a checkpoint's `quantization_config` says that it holds."""

from dataclasses import dataclass
from typing import Any, Literal

from batonserve.errors import BatonError
from batonserve.kernels.packing import SPAN, Scheme

CHECKPOINT_VERSION = 1
"""Checkpoints name their format, so a change to an entry of `FORMATS` needs a new version."""
EMBEDDING = "model.embed_tokens.weight"
UNEMBEDDING = "lm_head.weight"


@dataclass(frozen=True)
class Format:
    dense: Scheme
    experts: Scheme | None = None
    """If theirs is another."""
    calibrated: bool = False
    smoothed: bool = False

    @property
    def unembedding(self) -> Scheme | None:
        """For one that is not tied. Beside rounded weights, it would be much of what a small step reads."""
        return None if self.dense.activations else Scheme("int8")

    def scheme(self, name: str) -> Scheme:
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
}
STORED_AS = {
    "block_wise_fp8": ("block_wise_fp8", "fp8"),
    "fbgemm_fp8": ("fp8",),
    "compressed_tensors": ("fp8",),
    "moe_wna16": ("awq", "gptq"),
}
"""For a value of --quantization, the checkpoints that agree with it, where those do not just have its name."""


@dataclass(frozen=True)
class Stored:
    method: Literal["baton", "gptq", "awq", "fp8", "gguf"]
    format: str
    """Ours by its name, and else the method."""
    bits: int = 0
    group: int = 0
    zero_offset: int = 0
    """What GPTQ's first format took off its zeros."""


def read_stored(raw: dict[str, Any] | None) -> Stored | None:
    if not raw:
        return None
    method = str(raw.get("quant_method")).lower()
    if method == "baton":
        if raw.get("version") != CHECKPOINT_VERSION or raw.get("format") not in FORMATS:
            found = f"{raw.get('format')!r} of version {raw.get('version')!r}"
            raise BatonError(
                f"The checkpoint is in the format {found}. This release reads version {CHECKPOINT_VERSION}."
            )
        return Stored("baton", raw["format"])
    if method == "gguf":
        return Stored("gguf", "gguf")
    if method in ("fp8", "fbgemm_fp8") or (method, raw.get("format")) == ("compressed-tensors", "float-quantized"):
        if list(raw.get("weight_block_size") or [SPAN, SPAN]) != [SPAN, SPAN]:
            raise BatonError(f"FP8 blocks must be {SPAN} by {SPAN}, not {raw['weight_block_size']}.")
        return Stored("fp8", "fp8")
    if method not in ("gptq", "awq"):
        raise BatonError(
            f"This checkpoint is quantised by {method!r} (quantization_config), which is not supported. "
            "FP8, GPTQ, AWQ and those of `baton quantize` are."
        )
    bits, group = raw.get("bits", 4), raw.get("group_size", SPAN)
    packing = str(_gptq_packing(raw) if method == "gptq" else raw.get("version") or "").lower()
    if packing not in (("", "gptq", "gptq_v2") if method == "gptq" else ("", "gemm")):
        raise BatonError(f"{method.upper()} checkpoints packed as {packing!r} are not supported.")
    if bits not in ((4, 8) if method == "gptq" else (4,)) or group not in (-1, 32, 64, 128, 256, 512, 1024):
        raise BatonError(f"{method.upper()} with {bits} bits in groups of {group} is not supported.")
    if raw.get("lm_head") or raw.get("dynamic"):
        raise BatonError("GPTQ checkpoints with a quantised lm_head or `dynamic` rules are not supported.")
    if method == "awq":
        return Stored("awq", method, bits, max(group, 0))
    return Stored("gptq", method, bits, max(group, 0), int(packing != "gptq_v2"))


def _gptq_packing(raw: dict[str, Any]) -> object:
    """AutoGPTQ and GPTQModel have each of these keys in some release."""
    return "marlin" if raw.get("is_marlin_format") else raw.get("checkpoint_format") or raw.get("format") or ""
