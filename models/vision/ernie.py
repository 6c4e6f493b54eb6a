"""ERNIE-4.5-VL: an image keeps its shape, a transformer with 2-D RoPE encodes it whole, and a resampler merges it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from batonserve.kernels.tensor import Tensor
from batonserve.models.vision.grid import GridTower, GridTransformer, read_grid
from batonserve.models.vision.interface import Encoder
from batonserve.models.vision.tower import Section
from batonserve.models.vision.transformer import Norm, check_for_tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels, Matrix
    from batonserve.models.loading.weights import Weights

_TOWER = "model.vision_tower"
_RESAMPLER = "model.resampler_model"
_NUMBERED = {
    f"{_RESAMPLER}.{mlp}.{number}": f"{_RESAMPLER}.{mlp}.{name}"
    for mlp in ("spatial_linear", "temporal_linear")
    for number, name in ((0, "fc1"), (2, "fc2"), (3, "ln"))
}


@dataclass(frozen=True, kw_only=True)
class ErnieVl(GridTower):
    frames: int
    """The resampler joins so many frames of a video, and takes a still for as many equal ones."""
    output_epsilon: float
    aliases = ("<|image@placeholder|>",)
    other_stems: ClassVar[dict[str, str]] = {"model.vision_model": _TOWER, "vision_model": _TOWER} | _NUMBERED

    def encoder(self, kernels: Kernels) -> Encoder:
        return _Encoder(self, kernels)


class _Encoder(GridTransformer):
    def __init__(self, model: ErnieVl, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        self._model = model
        self._repeats = self._backend.upload(np.arange(self._most_tokens, dtype=np.int32).repeat(model.frames))

    def load(self, weights: Weights) -> None:
        model, hidden, merged = self._model, self._model.hidden, self._merged
        stem = _TOWER
        check_for_tower(weights, f"{stem}.ln.weight", hidden)
        shape = hidden, 3 * model.patch**2
        self._embedding = self._read_linear(weights, [f"{stem}.patch_embed.proj"], shape, biased=False)
        self._blocks = [
            self._read_block(weights, f"{stem}.blocks.{layer}", "norm", ["attn.qkv"], "attn.proj")
            for layer in range(model.layers)
        ]
        self._last_norm = self._read_norm(weights, f"{stem}.ln", hidden)
        self._spatial = self._read_mlp(weights, f"{_RESAMPLER}.spatial_linear", merged)
        self._temporal = self._read_mlp(weights, f"{_RESAMPLER}.temporal_linear", model.frames * merged)
        self._output = self._read_linear(weights, [f"{_RESAMPLER}.mlp"], (model.outputs, merged))
        self._gain = weights.read({f"{_RESAMPLER}.after_norm.weight": (model.outputs,)})

    @property
    def _projection_cost(self) -> int:
        return self._merged * ((3 + self._model.frames) * self._merged + self._model.outputs)

    def _project(self, merged: Tensor, out: Tensor) -> None:
        (rows, width), frames = merged.shape, self._model.frames
        self._mlp(merged, self._spatial, merged)
        self._kernels.gather(merged, self._repeats[: rows * frames], repeated := self._spare(1, rows * frames, width))
        self._mlp(repeated.view((rows, frames * width)), self._temporal, merged)
        self._kernels.linear(merged, self._output, projected := self._spare(0, rows, self._model.outputs))
        self._kernels.add_norm(projected, None, self._gain, self._model.output_epsilon, out)

    def _mlp(self, x: Tensor, mlp: tuple[Matrix, Matrix, Norm], out: Tensor) -> None:
        (first, second, norm), inner, outer = mlp, self._spare(0, *out.shape), self._spare(1, *out.shape)
        self._kernels.linear(x, first, inner)
        self._vision.activate(inner, "erf")
        self._kernels.linear(inner, second, outer)
        self._vision.layer_norm(outer, None, *norm, self._model.epsilon, out)

    def _read_mlp(self, weights: Weights, stem: str, inputs: int) -> tuple[Matrix, Matrix, Norm]:
        width = self._merged
        return (
            self._read_linear(weights, [f"{stem}.fc1"], (width, inputs)),
            self._read_linear(weights, [f"{stem}.fc2"], (width, width)),
            self._read_norm(weights, f"{stem}.ln", width),
        )


def read_ernie(config: Section, processor: Section) -> ErnieVl:
    """Where there are two names, the first is transformers' and the second Baidu's."""
    tower, size = config.section("vision_config"), processor.section("size")
    text = config.section("text_config") if "text_config" in config else config
    hidden = tower.whole("embed_dim" if "embed_dim" in tower else "hidden_size", 1280)
    return ErnieVl(
        token=config.whole("image_token_id", config.whole("im_patch_id", 100295, least=0), least=0),
        layers=tower.whole("depth", 32),
        hidden=hidden,
        intermediate=tower.whole("intermediate_size", int(hidden * tower.real("mlp_ratio", 4))),
        activation=tower.activation("quick_gelu"),
        epsilon=tower.real("rms_norm_eps", 1e-6),
        outputs=text.whole("hidden_size", 2560),
        frames=tower.whole("temporal_merge_size", config.whole("temporal_conv_size", 2), least=2, most=2),
        output_epsilon=text.real("rms_norm_eps", 1e-5),
        min_pixels=size.whole("shortest_edge", processor.whole("min_pixels", 56 * 56)),
        max_pixels=size.whole("longest_edge", processor.whole("max_pixels", 28 * 28 * 6177)),
        **read_grid(tower, processor, usual_patch=14),
    )
