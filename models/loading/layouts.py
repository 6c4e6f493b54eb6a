"""Brings a checkpoint's tensors to transformers' names and orientation, whichever library saved them.

    torch           [out, in]; q, k, v, gate and up apart                 (transformers, and ERNIE's -PT)
    paddle          [in, out]; apart, or [Q | K | V] and [gate | up]      (ERNIE's -Paddle)
    paddleformers   [in, out]; each KV head's Q, K and V together         (its native save)

Shapes are believed first. The layout settles only what they leave open: square matrices, and the order of a fused QKV.
"""

import re

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.models.config import ModelConfig
from batonserve.models.layers.mlp import GatedMLP
from batonserve.models.layers.moe import ExpertsByModality
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.quantized.formats import EMBEDDING, UNEMBEDDING
from batonserve.models.traits import Experts

_PUBLISHED_ERNIE = "Ernie4_5_ForCausalLM"
_NAMES = {
    "block_sparse_moe.router.layer.": "mlp.gate.",
    "block_sparse_moe.router.": "mlp.gate.",
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.": "mlp.",
    "gate.moe_statics.": "gate.",
    "mlp.moe_statics.": "mlp.gate.",
}
_OF_THE_DECODER = re.compile(r"model\.(layers|mtp_\w+)\.|lm_head\.")
_OF_A_BARE_MODEL = ("embed_tokens.", "layers.", "norm.")
"""A model that was saved without a head, as embedding models are, has no `model.` before these."""
_ROWS_COMPARED = 256


def standardise(arrays: Arrays, config: ModelConfig, layout: str) -> Arrays:
    """`layout` is the user's word, or "auto".

    As in transformers, a config that says tied yields to a file with two different tables. If the file has one table,
    under either name or both, it is left as the embedding alone.
    """
    known = "torch" if config.quantized else _tell_layout(arrays, config) if layout == "auto" else layout
    arrays = {("model" + name[5:] if name.startswith("ernie.") else name): array for name, array in arrays.items()}
    arrays = {standard_name(name, config): array for name, array in arrays.items()}
    if config.unstack:
        arrays = config.unstack(arrays, config)
    if config.tied and _head_is_a_copy(arrays):
        del arrays[UNEMBEDDING]
    standard = {name: arrays.pop(name) for name in list(arrays) if not _OF_THE_DECODER.match(name)}
    turned = _turned(arrays, config, known)
    for name, array in arrays.items():
        stem, module, kind = _parts(name)
        if (kind == "weight" and turned.get(module) and array.ndim == 2) or f"{stem}.{module}.super_scales" in arrays:
            array = array.T
        if stem == "model.mtp_linear_proj" and array.shape == (2 * config.hidden, config.hidden):
            array = array.T
        if module == "qkv_proj":
            pieces = zip(("q_proj", "k_proj", "v_proj"), _split_qkv(name, array, config, known), strict=True)
        elif module == "up_gate_proj":
            pieces = zip(("gate_proj", "up_proj"), np.array_split(array, 2), strict=True)
        else:
            standard[name] = array
            continue
        standard |= {f"{stem}.{part}.{kind}": piece for part, piece in pieces}
    if config.tied and UNEMBEDDING in standard and EMBEDDING not in standard:
        standard[EMBEDDING] = standard.pop(UNEMBEDDING)
    biased = any(mlp.bias for mlp in config.parts(GatedMLP))
    if biased and config.architecture.startswith("Ernie"):  # in paddleformers, `use_bias` spares the MLP
        for name in [name for name in standard if ".mlp." in name and name.endswith(".weight")]:
            standard.setdefault(
                name.removesuffix("weight") + "bias", np.zeros(len(standard[name]), standard[name].dtype)
            )
    if by_modality := config.parts(ExpertsByModality):
        image_experts = by_modality[0].image_experts
        standard |= _by_expert(_take_image_experts(standard, image_experts), image_experts)
    return _by_expert(standard, config.experts) if config.experts else standard


def standard_name(name: str, config: ModelConfig) -> str:
    for theirs, ours in (config.tensor_names | _NAMES).items():
        name = name.replace(theirs, ours)
    for theirs, ours in config.vision.other_stems.items() if config.vision else ():
        if name.startswith(f"{theirs}."):
            return ours + name.removeprefix(theirs)
    return f"model.{name}" if name.startswith(_OF_A_BARE_MODEL) else name


def _head_is_a_copy(arrays: Arrays) -> bool:
    """Of the embedding, either way round and in any floating-point type."""
    if EMBEDDING not in arrays or UNEMBEDDING not in arrays:
        return False
    return any(_same_values(arrays[EMBEDDING], head) for head in (arrays[UNEMBEDDING], arrays[UNEMBEDDING].T))


def _same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or one.ndim != 2:
        return False
    bands = (slice(first, first + _ROWS_COMPARED) for first in range(0, len(one), _ROWS_COMPARED))
    if one.dtype == other.dtype:
        bits = f"u{one.itemsize}"  # numpy compares float16 values slowly
        return all(np.array_equal(one[band].view(bits), other[band].view(bits)) for band in bands)
    return all(np.array_equal(convert(one[band], "float32"), convert(other[band], "float32")) for band in bands)


def _take_image_experts(arrays: Arrays, experts: Experts) -> Arrays:
    """Baidu's files number them after the text's, and keep their router and bias beside the text's."""
    taken: Arrays = {}
    for name in list(arrays):
        layer, _, rest = name.partition(".mlp.")
        numbered, ours = re.fullmatch(r"experts\.(\d+)(\..*)", rest), f"{layer}.mlp.images."
        if rest.startswith("images."):
            taken[name] = arrays.pop(name)
        elif rest.startswith("shared_experts."):
            taken[ours + rest] = arrays[name]
        elif rest == "gate.weight_1":
            taken[ours + "gate.weight"] = arrays[name].T
        elif rest == "gate.e_score_correction_bias" and arrays[name].size == 2 * experts.count:
            arrays[name], taken[ours + rest] = arrays[name].reshape(2, -1)
        elif numbered and int(numbered[1]) >= experts.count and f"{layer}.mlp.gate.weight_1" in arrays:
            taken[f"{ours}experts.{int(numbered[1]) - experts.count}{numbered[2]}"] = arrays.pop(name)
    for name in [name for name in arrays if name.endswith(".gate.weight_1")]:
        del arrays[name]
    return taken


def _by_expert(arrays: Arrays, experts: Experts) -> Arrays:
    """Give each expert matrices of its own. The shared MLP is cut into further experts of the same size."""
    apart: Arrays = {}
    for name, array in arrays.items():
        stem, module, kind = _parts(name)
        if name.endswith("e_score_correction_bias"):
            apart[name] = array.reshape(-1)
        elif module == "experts" and array.ndim == 3:
            apart |= _unstacked(f"{stem}.experts", kind, array)
        elif stem.endswith(".shared_experts") and experts.shared and kind == "weight" and array.itemsize > 1:
            shared = enumerate(np.array_split(array, experts.shared, int(module == "down_proj")), experts.count)
            apart |= {f"{stem.removesuffix('shared_experts')}experts.{i}.{module}.{kind}": x for i, x in shared}
        else:
            apart[name] = array
    return apart


def _unstacked(prefix: str, kind: str, stack: np.ndarray) -> Arrays:
    """transformers' `gate_up_proj` or `down_proj`, or with FP8 their scales. One scale may serve both gate and up."""
    module = kind.removesuffix("_scale_inv")
    tensor = "weight" if module == kind else "weight_scale_inv"
    names = ["gate_proj", "up_proj"] if module == "gate_up_proj" else [module]
    apart: Arrays = {}
    for index, matrix in enumerate(stack):
        pieces = [matrix] * len(names) if matrix.size == 1 else np.array_split(matrix, len(names))
        apart |= {f"{prefix}.{index}.{name}.{tensor}": piece for name, piece in zip(names, pieces, strict=True)}
    return apart


def _parts(name: str) -> tuple[str, str, str]:
    stem, module, kind = ["", "", *name.rsplit(".", 2)][-3:]
    return stem, module, kind


def _tell_layout(arrays: Arrays, config: ModelConfig) -> str | None:
    fused = any("qkv_proj" in standard_name(name, config) for name in arrays)
    if any(name.startswith("ernie.") for name in arrays):
        return "paddle"
    if config.vision:
        return "torch"
    if not config.architecture.startswith("Ernie") and config.writer != "paddleformers":
        return None if fused else "torch"
    if not fused:
        return "torch" if config.writer == "transformers" else None
    if config.experts:  # one name serves both, and Baidu's files do not name paddleformers
        return "paddleformers" if config.writer == "paddleformers" else "paddle"
    if config.architecture == _PUBLISHED_ERNIE:
        return None if config.writer == "paddleformers" else "paddle"
    return "paddleformers" if config.writer == "paddleformers" else None


def _turned(arrays: Arrays, config: ModelConfig, layout: str | None) -> dict[str, bool]:
    """For each kind of matrix, whether it is stored as [in, out]."""
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    plain = {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    plain |= {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    fused = {"qkv_proj": (queries + 2 * keys, hidden), "up_gate_proj": (2 * inner, hidden)}
    router = {"gate": (config.experts.count, hidden)} if config.experts else {}
    # Experts have other sizes than a dense MLP, and are turned as the matrices of their names are.
    shapes = {_parts(n)[1]: x.shape for n, x in arrays.items() if n.endswith(".weight") and "experts." not in n}
    modules, turned = {_parts(name)[1] for name in arrays if name.endswith(".weight")}, dict[str, bool]()
    # paddleformers' export turns the plain matrices and leaves the fused ones, so the two groups are judged apart.
    for group in (plain, fused, router, {"lm_head": (config.vocabulary, hidden)}):
        present = [module for module in group if module in modules]
        verdicts = [shapes[m] == group[m][::-1] for m in present if m in shapes and len(set(group[m])) == 2]
        if present and not verdicts:
            if layout is None:
                raise _undecided(f"{present[0]} is square, so it could be stored either way round")
            verdicts = [layout == "paddle" or (layout == "paddleformers" and "lm_head" not in group)]
        turned |= dict.fromkeys(present, all(verdicts))
    return turned


def _split_qkv(name: str, array: np.ndarray, config: ModelConfig, layout: str | None) -> list[np.ndarray]:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    if len(array) != queries + 2 * keys:
        raise BatonError(f"{name} has the shape {array.shape}, and config.json implies {queries + 2 * keys} outputs.")
    if layout is None and config.kv_heads > 1:
        raise _undecided("qkv_proj could hold [Q | K | V] ('paddle') or each KV head's part in turn ('paddleformers')")
    groups = config.kv_heads if layout == "paddleformers" else 1
    pieces = np.split(
        array.reshape(groups, -1, *array.shape[1:]), [queries // groups, (queries + keys) // groups], axis=1
    )
    return [piece.reshape(-1, *array.shape[1:]) for piece in pieces]


def _undecided(doubt: str) -> BatonError:
    return BatonError(f"The checkpoint's layout cannot be told: {doubt}. Set --checkpoint-layout.")
