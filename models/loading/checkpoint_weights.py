"""A model's tensors as a checkpoint has them."""

from functools import cached_property
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.kernels.packing import Packed
from batonserve.kernels.tensor import DType, Tensor, convert
from batonserve.models.config import ModelConfig
from batonserve.models.loading.checkpoint import digest, open_checkpoint
from batonserve.models.loading.finite import check_finite
from batonserve.models.loading.gguf.blocks import QuantizedTensors
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.quantized.formats import EMBEDDING, FORMATS, UNEMBEDDING, Format
from batonserve.models.loading.quantized.rounding import quantize
from batonserve.models.loading.quantized.stored import read_packed, take_inputs
from batonserve.models.loading.weights import Parts, Weights, are_all


class CheckpointWeights(Weights):
    """The files are mapped, so only the rows that are asked for are read."""

    def __init__(
        self, kernels: Kernels, folder: Path, config: ModelConfig, layout: str, format: Format | None = None
    ) -> None:
        super().__init__(kernels, format)
        self._arrays = standardise(open_checkpoint(folder), config, layout)
        self._config = config
        self._finite: set[str] = set()
        """The tensors that have been scanned."""
        self.separate_head = _has_head(self._arrays)
        self._tied = config.tied and not self.separate_head
        """As the files have it, whatever model they are read into."""
        self._ours = FORMATS.get(config.quantized.format) if config.quantized else format
        """The format, be it asked for or stored, if it is one of Baton's. None stores its unembedding rounded."""
        self._rounds_unembedding = bool(self._ours and self._ours.unembedding)
        is_gguf = config.quantized and config.quantized.method == "gguf"
        self._blocks = QuantizedTensors(self._arrays, config.experts) if is_gguf else None

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._arrays)

    def check(self, parts: Parts) -> None:
        if EMBEDDING in parts and self._config.reads_unembedding:
            self._check_head(served_separately=UNEMBEDDING in parts)
        for name, shape in parts.items():
            self._find(name, shape)

    def _check_head(self, served_separately: bool) -> None:
        """New weights go into the memory of the old, and must give the bits that a start with them would."""
        if self.separate_head and not served_separately:
            raise BatonError(
                f"The checkpoint's {UNEMBEDDING} differs from its embedding, and the model that is served has one "
                "table for both. Start new workers with this checkpoint."
            )
        if self._tied and served_separately and self._rounds_unembedding:
            raise BatonError(
                f"The checkpoint ties {UNEMBEDDING} to its embedding, and the model that is served has a quantised "
                "one of its own. Start new workers with this checkpoint."
            )

    def read(self, parts: Parts, rows: np.ndarray | None = None) -> Tensor:
        found = {name: self._find(name, shape, self._dtype) for name, shape in parts.items()}
        arrays = list(found.values())
        if rows is not None and not are_all(rows, sum(map(len, arrays))):
            arrays = [found[name][run] for name, run in _runs(parts, rows)]
        arrays = [convert(array, self._dtype) for array in arrays]
        return self._upload(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))

    def read_columns(self, name: str, shape: tuple[int, int], part: int, parts: int) -> Tensor:
        return self._upload(convert(np.hsplit(self._find(name, shape, self._dtype), parts)[part], self._dtype))

    def _packed(self, parts: Parts, rows: np.ndarray) -> Packed | None:
        """Each part is quantised whole, so that its codes do not depend on the rows that a rank takes."""
        if self._blocks:
            return self._blocks.packed(parts, _runs(parts, rows))
        if not (self._format or self._config.quantized):
            return None
        wholes = ((self._whole(name, parts[name]), run) for name, run in _runs(parts, rows))
        pieces = [None if whole is None else whole[run] for whole, run in wholes]
        if not (packed := [piece for piece in pieces if piece is not None]):
            return None
        if len(packed) < len(pieces) or not all(map(packed[0].can_join, packed)):
            first = next(iter(parts)).removesuffix(".weight")
            raise BatonError(f"{first} and the matrices that run with it are not quantised alike, or in one order.")
        return Packed.join(packed)

    def _whole(self, name: str, shape: tuple[int, ...]) -> Packed | None:
        if self._ours and (self._format or name == UNEMBEDDING):
            return quantize(self._find(name, shape), self._ours.scheme(name))
        stored, experts, stem = self._config.quantized, self._config.experts, name.removesuffix(".weight")
        assert stored
        mlp, _, rest = stem.partition(".experts.")
        if name in self._arrays or stored.method == "baton" or not (experts and rest):
            return read_packed(self._arrays, stored, stem, *shape)
        number, module = rest.split(".")
        if (index := int(number) - experts.count) < 0:
            return read_packed(self._arrays, stored, stem, *shape)
        # The shared MLP is stored whole, and runs as several experts.
        down, size = module == "down_proj", experts.intermediate
        sizes = (shape[0], size * experts.shared) if down else (size * experts.shared, shape[1])
        whole = read_packed(self._arrays, stored, f"{mlp}.shared_experts.{module}", *sizes)
        return whole and (take_inputs(whole, index * size, size) if down else whole[index * size : (index + 1) * size])

    def _values(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return convert(self._find(name, shape), "float32")

    def _find(self, name: str, shape: tuple[int, ...], expanded: DType = "float32") -> np.ndarray:
        """As it is stored, but for GGUF's blocks, which are `expanded`."""
        self.asked[name] = shape
        if self._blocks and (blocks := self._blocks.get(name, shape)):
            return blocks.values(expanded)
        if name == UNEMBEDDING and self._tied:
            name = EMBEDDING
        elif name == UNEMBEDDING and not _has_head(self._arrays):
            raise BatonError(
                f"The checkpoint has no {name}. If the embedding serves as it, set tie_word_embeddings in config.json."
            )
        if name not in self._arrays or self._arrays[name].dtype.char in "ilbB":
            raise BatonError(f"The checkpoint has no floating-point tensor {name}.")
        if self._arrays[name].shape != shape:
            raise BatonError(f"{name} has the shape {self._arrays[name].shape}, and config.json implies {shape}.")
        if name not in self._finite:
            check_finite(name, self._arrays[name], self._dtype)
            self._finite.add(name)
        return self._arrays[name]


def _has_head(arrays: dict[str, np.ndarray]) -> bool:
    """A quantised one has other names than `UNEMBEDDING`."""
    return any(name.startswith("lm_head.") and name != "lm_head.bias" for name in arrays)


def _runs(parts: Parts, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Cut rows of the joined parts into runs of one part's own."""
    names, starts = list(parts), np.cumsum([0, *(shape[0] for shape in parts.values())])
    owners = np.searchsorted(starts, rows, "right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[[0, *cuts]], np.split(rows, cuts), strict=True)
    return [(names[owner], run - starts[owner]) for owner, run in runs]
