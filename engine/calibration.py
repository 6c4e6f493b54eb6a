"""`baton quantize`: watches each product's inputs while the model reads a text, and writes a quantised checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from batonserve.engine.builder import build_engine, load_kernels
from batonserve.engine.config import EngineConfig, check_experts, make_engine_config
from batonserve.engine.core import Engine
from batonserve.engine.teacher_forcing import WINDOW, read_logits, read_windows
from batonserve.errors import BatonError
from batonserve.kernels.experts import SWIGLU, Gating, Groups
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor, convert
from batonserve.messages import PoolingTask, Record
from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.quantized.writing import Inputs, Products, write_checkpoint
from batonserve.sampling_params import SamplingParams
from batonserve.settings import Settings


class _Watching:
    """Stands in for a kernel set."""

    def __init__(self, kernels: Kernels) -> None:
        self.products: Products = {}
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        self._see(x, weight, None)
        self._kernels.linear(x, weight, out)

    def gated_linear(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor, gelu: bool = False) -> None:
        self._see(x, weight, None)
        self._kernels.gated_linear(x, weight, scratch, out, gelu)

    def grouped_linear(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, gating: Gating = SWIGLU) -> None:
        self._see(x, weight, groups if len(x.shape) == 3 else None)
        self._kernels.grouped_linear(x, weight, groups, out, gating)

    def _see(self, x: Tensor, weight: Matrix, groups: Groups | None) -> None:
        """With `groups`, each expert has inputs of its own."""
        if not weight.parts:
            return
        download = self._kernels.backend.download
        rows = convert(download(x), "float32").reshape(-1, weight.inputs)
        if groups:
            lists = zip(download(groups.order), download(groups.counts), strict=True)
            pieces = [rows[slots[:count]] for slots, count in lists]
        else:
            pieces = [rows]
        if weight.parts not in self.products:
            self.products[weight.parts] = [Inputs(weight.inputs) for _ in pieces]
        for inputs, piece in zip(self.products[weight.parts], pieces, strict=True):
            inputs.see(piece)


def quantize_model(
    settings: Settings, text: Path | None, tokens: int, output: Path, say: Callable[[str], None]
) -> None:
    if not (name := settings.quantization):
        raise BatonError(f"Give --quantization: one of {', '.join(FORMATS)}.")
    if FORMATS[name].calibrated and not text:
        raise BatonError(f"{name} needs --text, a file that is like what the model will read.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise BatonError(f"{output} exists, and is not an empty folder.")
    engine_config = make_engine_config(
        settings.model_copy(update={"quantization": None, "enable_prefix_caching": False})
    )
    if engine_config.source.config.quantized:
        raise BatonError(f"{settings.model} is already quantised, as {engine_config.source.config.quantized.format}.")
    check_experts(name, engine_config.source.config)
    windows = read_windows(text, engine_config, tokens) if text else [[0, 0]]
    say(f"Reading {sum(map(len, windows))} tokens" if text else "Loading the model")
    products = _watch(engine_config, windows)
    say(f"Writing {output}")
    write_checkpoint(engine_config.source, settings.checkpoint_layout, name, products, bool(text), output)


def short_context(engine_config: EngineConfig) -> EngineConfig:
    """With a cache for one window, and no more."""
    length = min(WINDOW + 1, engine_config.dimensions.max_length)
    layout = engine_config.cache_layout
    blocks = {"num_gpu_blocks_override": layout.blocks_for(length) + layout.state_blocks}
    dimensions = replace(engine_config.dimensions, max_length=length)
    return replace(engine_config, settings=engine_config.settings.model_copy(update=blocks), dimensions=dimensions)


def _watch(engine_config: EngineConfig, windows: list[list[int]]) -> Products:
    engine_config = short_context(engine_config)
    kernels: Any = _Watching(load_kernels(engine_config))
    engine = build_engine(engine_config, kernels, pipelined=False)
    for window in windows:
        if not _reads_finitely(engine, window):
            results = "hidden states" if engine.pooler else "logits"
            raise BatonError(f"The model's {results} are not finite in {engine_config.dtype}. Try another --dtype.")
    products: Products = kernels.products
    return products


def _reads_finitely(engine: Engine, tokens: list[int]) -> bool:
    if not engine.pooler:
        return all(np.isfinite(convert(logits, "float32")).all() for logits in read_logits(engine, tokens))
    record = Record(tokens, len(tokens), SamplingParams(), pooling=PoolingTask(0))
    (output,) = engine.run([engine.prepare_pooling("", record)])
    return not output.error
