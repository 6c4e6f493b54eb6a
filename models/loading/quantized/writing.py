"""Writes a quantised checkpoint from a model's files and from what its products were seen to take in."""

import itertools
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.models.config_json import read_json
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.overrides import override
from batonserve.models.loading.paddleformers_files import complete_config
from batonserve.models.loading.pooling_files import module_files
from batonserve.models.loading.quantized.formats import CHECKPOINT_VERSION, FORMATS, QUADS, Format
from batonserve.models.loading.quantized.own import own_tensors
from batonserve.models.loading.quantized.rounding import quantize
from batonserve.models.loading.quantized.tensors import Arrays
from batonserve.models.loading.source import SMALL_FILES, ModelSource


class Inputs:
    """Of one product, by channel."""

    def __init__(self, width: int) -> None:
        self._count, self._sums, self._squares = 0, np.zeros(width), np.zeros(width)
        self._low, self._high = np.zeros(width, np.float32), np.zeros(width, np.float32)

    def see(self, rows: np.ndarray) -> None:
        self._count += len(rows)
        self._sums += rows.sum(0)
        self._squares += np.square(rows).sum(0)
        self._low = np.minimum(self._low, rows.min(0, initial=0))
        self._high = np.maximum(self._high, rows.max(0, initial=0))

    def smoothing(self, weights: list[np.ndarray]) -> np.ndarray:
        """SmoothQuant at strength 0.5, after centring: a channel's range is shared evenly with its column of weights.

        The centre is the mean, since the middle of the range would burden every token with a few tokens' outliers.
        """
        mean = self._sums / self._count
        ours = np.maximum(self._high - mean, mean - self._low)
        theirs = np.max([np.abs(convert(weight, "float32")).max(0) for weight in weights], 0)
        ours, theirs = (np.maximum(peaks, 0.01 * np.median(peaks) + 1e-12) for peaks in (ours, theirs))
        return np.stack([mean, np.sqrt(theirs / ours)]).astype(np.float32)

    def importance(self) -> np.ndarray:
        return self._squares / self._count if self._count else np.ones_like(self._squares)


Products = dict[tuple[str, ...], list[Inputs]]
"""By the names of a product's matrices: their one set of inputs, or that of each."""


def write_checkpoint(
    source: ModelSource, layout: str, format: str, products: Products, calibrated: bool, output: Path
) -> None:
    """The folder appears only when it is whole. Each layer has a file, so that only one is in memory."""
    assert source.folder, "a shape has no files"
    arrays = standardise(open_checkpoint(source.folder), source.config, layout)
    config = complete_config(read_json(source.folder / "config.json"), source.folder)
    config = override(config, source.overrides.config)
    config["quantization_config"] = {"quant_method": "baton", "version": CHECKPOINT_VERSION, "format": format}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            (folder := Path(scratch, "checkpoint")).mkdir()
            for layer, names in itertools.groupby(products, lambda names: int(names[0].split(".")[2])):
                tensors: Arrays = {}
                for parts in names:
                    weights = {name: arrays.pop(name) for name in parts}
                    tensors |= _product(weights, FORMATS[format], products[parts] if calibrated else [])
                write_safetensors(folder / f"model-layer-{layer:03}.safetensors", tensors)
            write_safetensors(folder / "model-rest.safetensors", arrays)
            _copy_small_files(source.folder, folder)
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            folder.replace(output)
    except OSError as error:
        raise BatonError(f"Cannot write {output}: {error}") from None


def _copy_small_files(source: Path, folder: Path) -> None:
    for path in itertools.chain.from_iterable(map(source.glob, [*SMALL_FILES, *module_files(source)])):
        if not path.name.endswith(".index.json"):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _product(weights: Arrays, format: Format, seen: list[Inputs]) -> Arrays:
    """Matrices that run as one product share their smoothing, so experts with inputs of their own have none."""
    smoothing = seen[0].smoothing(list(weights.values())) if format.smoothed and len(seen) == 1 else None
    tensors: Arrays = {}
    for index, (name, weight) in enumerate(weights.items()):
        scheme, stem = format.scheme(name), name.removesuffix(".weight")
        if scheme is None:
            tensors[name] = weight
            continue
        importance = seen[index % len(seen)].importance() if seen else None
        if smoothing is not None:
            weight = convert(weight, "float32")
            packed = quantize(weight / smoothing[1], scheme, importance)
            packed = replace(packed, bias=weight @ smoothing[0], smoothing=smoothing)
        else:
            packed = quantize(weight, scheme, importance)
        for kind, array in own_tensors(packed).items():
            expert = stem.removesuffix(".up_proj")
            if scheme == QUADS and f"{expert}.gate_proj.weight" in weights:  # FastDeploy has gate and up as one
                gate = tensors.pop(f"{expert}.gate_proj.{kind}")
                tensors[f"{expert}.up_gate_proj.{kind}"] = np.concatenate([gate, array], -1)
            else:
                tensors[f"{stem}.{kind}"] = array
    return tensors
