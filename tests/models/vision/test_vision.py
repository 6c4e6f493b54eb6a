"""The image encoders and their preprocessing, against transformers."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from rig import CPU_SETS, EXACT_SETS, HAS_GPU, ON_GPU, TOLERANCE, Rig
from vision_models import MODELS, ernie_vl, kinds, picture, smolvlm, their_pixels

from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.kernels.vision_sets import vision_kernels
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.checkpoint_weights import CheckpointWeights
from batonserve.models.loading.config_reader import read_config
from batonserve.models.loading.digest import digest
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.source import find_model
from batonserve.models.loading.weights import DummyWeights
from batonserve.models.vision.families import read_vision
from batonserve.models.vision.pictures import cut


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture(scope="module", params=kinds())
def folder(request, root):
    return MODELS[request.param](root)


def load(folder, rig, **changes):
    config = read_config(folder)
    vision = replace(config.vision, **changes)
    encoder = vision.encoder(rig.kernels)
    weights = CheckpointWeights(rig.kernels, open_checkpoint(folder), config, "auto")
    encoder.load(weights)
    weights.check(dict(weights.asked))
    return vision, encoder


def test_a_trainers_tensors_have_the_names_that_are_read(folder):
    config, in_memory = (
        read_config(folder),
        transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict(),
    )
    theirs = standardise({name: tensor.numpy() for name, tensor in in_memory.items()}, config, "torch")
    assert digest(theirs) == digest(standardise(open_checkpoint(folder), config, "auto"))


def encode(encoder, pixels):
    """Returns the features, and how often it yielded."""
    work, turns = encoder.encode(pixels), 0
    while True:
        try:
            next(work)
        except StopIteration as end:
            return convert(end.value, "float32"), turns
        turns += 1


@functools.cache
def their_features(folder, file):
    """As [tokens, levels, hidden]."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        features = model.get_image_features(**their_pixels(folder, [file]), return_dict=True)
    levels = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
    return np.stack([torch.vstack(list(level)).numpy() for level in levels], 1)


def assert_same_pixels(folder, vision, file):
    ours, theirs = vision.pixels(file), their_pixels(folder, [file])["pixel_values"].numpy()
    if theirs.ndim > 2:
        theirs = cut(theirs.reshape(-1, *theirs.shape[-3:]).transpose(0, 2, 3, 1), vision.patch, vision.merge)
    frames = theirs.reshape(-1, theirs.shape[-1] // ours.shape[-1], vision.patch**2)
    shaded = vision.shades()[np.arange(3)[:, None], ours.reshape(-1, 3, vision.patch**2)]
    assert all(np.array_equal(shaded.ravel(), frame.ravel()) for frame in frames.swapaxes(0, 1))


@pytest.mark.parametrize(
    "kind", [*CPU_SETS, pytest.param(("triton", "float32"), marks=pytest.mark.slow, id="triton"), ON_GPU]
)
def test_features_are_transformers(folder, kind):
    rig = Rig(kind)
    file = picture(1, 90, 20) if rig.name == "triton" and not HAS_GPU else picture(1, 260, 150)  # interpreted
    vision, encoder = load(folder, rig)
    ours, theirs = encode(encoder, vision.pixels(file))[0], their_features(folder, file)
    ours = ours * read_config(folder).embedding_scale
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) <= 3 * TOLERANCE[rig.dtype] * np.linalg.norm(theirs)


def test_pixels_are_transformers_for_any_shape_and_kind_of_file(folder):
    from PIL import Image

    vision, turned = read_config(folder).vision, Image.Exif()
    turned[274] = 6  # the orientation
    sizes = [(1, 1), (200, 1), (2, 400), (32, 32), (96, 33), (65, 97), (42, 70), (500, 333), (3000, 15)]
    files = [picture(0, *size) for size in sizes]
    files += [picture(1, 70, 40, "PNG", mode) for mode in ("RGBA", "LA", "L", "1", "P", "I;16")]
    files += [picture(2, 70, 40, format, exif=turned) for format in ("JPEG", "PNG", "WEBP")]
    files += [picture(3, 70, 40, "JPEG", "CMYK"), picture(3, 70, 40, "WEBP", "RGBA")]
    files += [picture(4, 70, 40, "GIF", "P", transparency=100)]
    for file in files:
        assert_same_pixels(folder, vision, file)


def test_layouts_are_transformers_and_fit_the_buffers(root):
    """In the published models' sizes."""
    sizes = np.exp(np.random.default_rng(0).uniform(0, 8.5, (2000, 2))).astype(int).tolist()
    sizes = [size for size in [*sizes, (400, 2), (1600, 1200), (1920, 1080)] if max(size) <= 200 * min(size)]
    ernie, smol = read_config(ernie_vl(root)).vision, replace(read_config(smolvlm(root)).vision, tile=512, longest=2048)
    tiler = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    resize = transformers.models.ernie4_5_vl_moe.image_processing_pil_ernie4_5_vl_moe.smart_resize
    qwen = replace(read_config(MODELS["qwen3-vl"](root)).vision, patch=16, min_pixels=2**16, max_pixels=2**24)
    qwens = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 2**16, "longest_edge": 2**24}, patch_size=16)
    for width, height in sizes:
        tokens = qwen.layout(width, height, "").tokens
        assert qwens.get_number_of_image_patches(height, width, {}) // 4 == tokens <= qwen.most_tokens
        for model in (ernie, replace(ernie, max_pixels=28 * 28 * 6177), replace(ernie, min_pixels=ernie.max_pixels)):
            layout = model.layout(width, height, "")
            assert tuple(28 * side for side in layout.grid) == resize(
                height, width, 28, model.min_pixels, model.max_pixels
            )
            assert layout.tokens <= model.most_tokens
        assert smol.layout(width, height, "").tokens == tiler.get_number_of_image_patches(height, width, {})[0] * 32**2


@pytest.mark.parametrize("kind", EXACT_SETS)
def test_features_depend_on_neither_the_turns_nor_the_image_before(folder, kind, monkeypatch):
    rig = Rig(kind)
    vision, encoder = load(folder, rig)
    pixels = vision.pixels(picture(2, 200, 230))
    whole, turns = encode(encoder, pixels)
    assert turns == 0
    monkeypatch.setattr("batonserve.models.vision.transformer.DOWNLOAD_BYTES", whole.size - 4)
    downloaded, turns = encode(encoder, pixels)
    assert turns >= 2 and np.array_equal(downloaded, whole)
    monkeypatch.setattr(type(vision_kernels(rig.kernels)), "turn", 10**5)
    encoder.warm_up()
    abandoned = encoder.encode(vision.pixels(picture(3, 300, 100)))
    next(abandoned), next(abandoned)
    monkeypatch.setattr(rig.backend, "empty", None)  # its buffers are fixed
    pieced, turns = encode(encoder, pixels)
    assert turns >= 8 and np.array_equal(pieced, whole)


@pytest.mark.parametrize("tower", ["vision_model", "model.vision_tower"])
def test_ernie_loads_under_each_naming(root, tmp_path, tower):
    names = {"model.vision_model": tower}
    if "tower" in tower:
        names |= {"_linear.0": "_linear.fc1", "_linear.2": "_linear.fc2", "_linear.3": "_linear.ln"}
    arrays = open_checkpoint(source := ernie_vl(root))
    for old, new in names.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    write_safetensors(shutil.copytree(source, tmp_path / "renamed") / "model.safetensors", arrays)
    rig, file = Rig(("cpu", "float32")), picture(0, 60, 60)
    (vision, ours), (_, renamed) = load(source, rig), load(tmp_path / "renamed", rig)
    assert np.array_equal(encode(ours, vision.pixels(file))[0], encode(renamed, vision.pixels(file))[0])


def test_dummy_weights_give_features(folder):
    rig, vision = Rig(("cpu", "float32")), read_config(folder).vision
    (encoder := vision.encoder(rig.kernels)).load(DummyWeights(rig.kernels, 0))
    features = encode(encoder, vision.pixels(picture(0, 60, 60)))[0]
    assert features.shape == (vision.layout(60, 60, "").tokens, vision.levels, vision.outputs)
    assert features.std() > 0


@pytest.mark.parametrize(
    ("tower", "processor", "message"),
    [
        ({"hidden_size": 49, "num_heads": 2}, {}, "must divide 49"),
        ({"patch_size": [8, 8]}, {}, r"patch_size is \[8, 8\]"),
        ({"hidden_act": "relu"}, {}, "hidden_act is 'relu'"),
        ({}, {"image_std": [1, 0, 1]}, "image_std is"),
        ({}, {"do_resize": False}, "do_resize is False"),
        ({}, {"size": 5}, "size of preprocessor_config.json must be a JSON object"),
    ],
)
def test_settings_that_cannot_run_are_refused(folder, tmp_path, tower, processor, message):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= tower
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(BatonError, match=message):
        read_vision(config, tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "processor", "message"),
    [
        ("qwen3-vl", {"out_hidden_size": 64}, {}, "out_hidden_size is 64"),
        ("qwen3-vl", {"num_position_embeddings": 50}, {}, "must be a square"),
        ("qwen3-vl", {"deepstack_visual_indexes": [-1]}, {}, r"deepstack_visual_indexes is \[-1\]"),
        ("qwen3-vl", {}, {"temporal_patch_size": 1}, "temporal_patch_size"),
        ("qwen3-vl", {}, {"merge_size": 1}, "merge_size"),
        ("gemma3", {"image_size": 40}, {}, "10 patches a side cannot be pooled"),
        ("gemma3", {}, {"size": {"height": 50, "width": 60}}, "size is not config.json's image_size"),
    ],
)
def test_a_familys_own_settings_are_checked(root, tmp_path, kind, changes, processor, message):
    config = json.loads((MODELS[kind](root) / "config.json").read_text())
    config["vision_config"] |= changes
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(BatonError, match=message):
        read_vision(config, tmp_path)


@pytest.mark.slow
def test_the_published_smolvlm_has_transformers_pixels_and_features():
    folder, file = find_model("HuggingFaceTB/SmolVLM-256M-Instruct", dummy=False).folder, picture(0, 640, 480, "JPEG")
    vision, encoder = load(folder, Rig(("cpu", "float32")))
    assert_same_pixels(folder, vision, file)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():  # only the last tile, which is the whole image
        last = their_pixels(folder, [file])["pixel_values"][:, -1:]
        theirs = model.get_image_features(last, return_dict=True).pooler_output[0].numpy()
    ours, turns = encode(encoder, vision.pixels(file)[-1:])
    assert turns > 30 and np.linalg.norm(ours[:, 0] - theirs) <= 1e-4 * np.linalg.norm(theirs)
