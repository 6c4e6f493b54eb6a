"""ERNIE-4.5-VL: an image keeps its shape, a transformer with 2-D RoPE encodes it whole, and a resampler merges it."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import Tensor
from batonserve.models.vision.interface import Encoder, Layout
from batonserve.models.vision.pictures import MAX_ASPECT_RATIO, cut, decode, places
from batonserve.models.vision.tower import Section, Tower
from batonserve.models.vision.transformer import Norm, Transformer

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels, Matrix
    from batonserve.models.loading.weights import Weights

_BICUBIC = 3
_CLIP_MEAN, _CLIP_DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_TOWERS = ("model.vision_model", "vision_model", "model.vision_tower")
_RESAMPLER = "model.resampler_model"


@dataclass(frozen=True, kw_only=True)
class ErnieVl(Tower):
    theta: float
    frames: int
    """The resampler joins so many frames of a video, and takes a still for as many equal ones."""
    output_epsilon: float
    min_pixels: int
    max_pixels: int
    aliases = ("<|image@placeholder|>",)

    @property
    def most_tokens(self) -> int:
        """Sides are rounded up to one token, and in a small image to whole ones, which can exceed `max_pixels`."""
        least, most = (pixels / (self.patch * self.merge) ** 2 for pixels in (self.min_pixels, self.max_pixels))
        rounded_up = least + math.sqrt(least * MAX_ASPECT_RATIO) + math.sqrt(least) + 1
        return math.ceil(max(most, math.sqrt(most * MAX_ASPECT_RATIO), rounded_up))

    def layout(self, width: int, height: int, token: str) -> Layout:
        rows, columns = self._grid(width, height)
        return Layout(token * (rows * columns), rows * columns, (rows, columns))

    def pixels(self, file: bytes) -> np.ndarray:
        image, side = decode(file), self.patch * self.merge
        rows, columns = self._grid(*image.size)
        return cut(np.asarray(image.resize((columns * side, rows * side), self.resample))[None], self.patch, self.merge)

    def encoder(self, kernels: Kernels) -> Encoder:
        return _Encoder(self, kernels)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        side = self.patch * self.merge
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            return max(math.floor(height / excess / side), 1), max(math.floor(width / excess / side), 1)
        if rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * growth / side), math.ceil(width * growth / side)
        return rows, columns


class _Encoder(Transformer):
    _rotations: Tensor

    def __init__(self, model: ErnieVl, kernels: Kernels) -> None:
        tokens = min(model.most_tokens, kernels.dimensions.max_length)  # the ingress refuses a longer prompt
        super().__init__(model, kernels, tokens, 1)
        self._model = model
        self._rotations = self._backend.zeros((tokens * model.merge**2, model.head_size), "float32")
        self._repeats = self._backend.upload(np.arange(tokens, dtype=np.int32).repeat(model.frames))

    def load(self, weights: Weights) -> None:
        model, hidden, merged = self._model, self._model.hidden, self._merged
        stem = _present(weights, _TOWERS, "ln.weight", hidden)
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

    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        model, half = self._model, self._model.head_size // 2
        at = places(pixels.shape[1], pixels.shape[2], model.merge)
        speeds = (model.theta ** -(np.arange(0, half, 2) / half)).astype(np.float32)
        angles = (np.arange(at.max() + 1, dtype=np.float32)[:, None] * speeds).astype(np.float64)
        turns = [turn(angles).astype(np.float32)[at].reshape(len(at), half) for turn in (np.cos, np.sin)]
        self._backend.copy(self._rotations[: len(at)], Tensor.over(np.hstack(turns)))
        return (yield from super().encode(pixels))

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
        numbered = _present(weights, (f"{stem}.0", f"{stem}.fc1"), "bias", width).endswith("0")
        first, second, norm = (f"{stem}.{part}" for part in (("0", "2", "3") if numbered else ("fc1", "fc2", "ln")))
        return (
            self._read_linear(weights, [first], (width, inputs)),
            self._read_linear(weights, [second], (width, width)),
            self._read_norm(weights, norm, width),
        )


def _present(weights: Weights, stems: tuple[str, ...], vector: str, size: int) -> str:
    """The stem under which the checkpoint has this vector: Baidu and transformers name their modules differently."""
    complaints = []
    for stem in stems:
        try:
            weights.check({f"{stem}.{vector}": (size,)})
            return stem
        except BatonError as error:
            weights.asked.pop(f"{stem}.{vector}", None)  # new weights must have whatever is listed there
            complaints.append(str(error))
    raise BatonError(" ".join(complaints))


def read_ernie(config: Section, processor: Section) -> ErnieVl:
    """Where there are two names, the first is transformers' and the second Baidu's."""
    tower, size = config.section("vision_config"), processor.section("size")
    text = config.section("text_config") if "text_config" in config else config
    hidden = tower.whole("embed_dim" if "embed_dim" in tower else "hidden_size", 1280)
    patch, merge = tower.whole("patch_size", 14), tower.whole("spatial_merge_size", 2)
    if (processor.whole("patch_size", patch), processor.whole("merge_size", merge)) != (patch, merge):
        raise BatonError("The image processor's patch_size and merge_size are not those of config.json.")
    model = ErnieVl(
        token=config.whole("image_token_id", config.whole("im_patch_id", 100295, least=0), least=0),
        layers=tower.whole("depth", 32),
        hidden=hidden,
        heads=tower.whole("num_heads", 16),
        intermediate=tower.whole("intermediate_size", int(hidden * tower.real("mlp_ratio", 4))),
        activation=tower.activation("quick_gelu"),
        epsilon=tower.real("rms_norm_eps", 1e-6),
        patch=patch,
        merge=merge,
        outputs=text.whole("hidden_size", 2560),
        theta=tower.section("rope_parameters").real("rope_theta", 10000),
        frames=tower.whole("temporal_merge_size", config.whole("temporal_conv_size", 2), least=2, most=2),
        output_epsilon=text.real("rms_norm_eps", 1e-5),
        min_pixels=size.whole("shortest_edge", processor.whole("min_pixels", 56 * 56)),
        max_pixels=size.whole("longest_edge", processor.whole("max_pixels", 28 * 28 * 6177)),
        **processor.colours(_BICUBIC, _CLIP_MEAN, _CLIP_DEVIATION),
    )
    if model.head_size % 4:
        raise BatonError(f"2-D RoPE needs a head size that is a multiple of 4, not {model.head_size}.")
    return model
