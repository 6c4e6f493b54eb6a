"""Small random checkpoints of the models that see, pictures to show them, and transformers' view of both."""

import base64
import functools
import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tiny import VOCABULARY

from batonserve.router.text.tokenizer import stand_in

_TEXT = {
    "num_hidden_layers": 2,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SMOLVLM_MARKERS = [*_TILES, "<global-img>", "<fake_token_around_image>", "<end_of_utterance>", "<image>"]
ERNIE_MARKERS = [f"<|{kind}_{part}|>" for kind in ("VIDEO", "IMAGE") for part in ("START", "END", "PLACEHOLDER")]
QWEN_MARKERS = [
    f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "video_pad", "image_pad")
]
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA_MARKERS = ["<start_of_turn>", "<end_of_turn>", *_GEMMA_TOKENS.values()]
IMAGE_TOKEN = VOCABULARY - 1
"""Of every model, whose markers are its last tokens."""
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def smolvlm(root):
    """A tile is 32 pixels a side and 4 tokens, and an image has up to 3 by 3 and the whole."""
    if not (folder := root / "smolvlm").exists():
        tower = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.Idefics3Config(
            text_config=_TEXT | {"model_type": "llama", "hidden_size": 96, "head_dim": 32},
            vision_config=tower | {"image_size": 32, "patch_size": 8},
            image_token_id=IMAGE_TOKEN,
            pad_token_id=0,
            scale_factor=2,
        )
        _save(folder, config, SMOLVLM_MARKERS, None)
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        files = {
            "preprocessor_config": sizes | {"image_processor_type": "Idefics3ImageProcessor"},
            "processor_config": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
            "chat_template": {"chat_template": _TEMPLATE.replace("IMAGE", "<image>")},
        }
        for name, fields in files.items():
            (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder


def ernie_vl(root):
    """A token is 28 pixels a side, and an image is scaled to between 4 and 64 of them."""
    if not (folder := root / "ernie-vl").exists():
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 6, 4]}
        experts = {"moe_num_experts": 6, "moe_k": 2, "moe_num_shared_experts": 2, "moe_intermediate_size": [48, 32]}
        names = [f"{kind}_{part}token_id" for kind in ("video", "image") for part in ("start_", "end_", "")]
        config = transformers.Ernie4_5_VLMoeConfig(
            text_config=_TEXT | experts | {"num_hidden_layers": 3, "hidden_size": 128, "rope_parameters": rope},
            vision_config={"depth": 2, "hidden_size": 40, "intermediate_size": 72, "num_heads": 2},
            **dict(zip(names, range(VOCABULARY - len(names), VOCABULARY), strict=True)),
        )
        template = _TEMPLATE.replace("IMAGE", "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")
        _save(folder, config, ERNIE_MARKERS, template)
        size = {"shortest_edge": 4 * 28 * 28, "longest_edge": 64 * 28 * 28}
        fields = {"image_processor": {"image_processor_type": "Ernie4_5_VLMoeImageProcessor", "size": size}}
        (folder / "processor_config.json").write_text(json.dumps(fields))
    return folder


def qwen(name, text, tower, root):
    """A token is 8 pixels a side, and an image is scaled to between 4 and 48 of them. Heads have 72 values."""
    if not (folder := root / name).exists():
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [7, 5, 4], "mrope_interleaved": True}
        text = _TEXT | {"hidden_size": 96, "head_dim": 32} | text
        text["rope_parameters"] = rope | text.get("rope_parameters", {})
        sizes = {"depth": 3, "hidden_size": 72, "num_heads": 1, "intermediate_size": 88, "out_hidden_size": 96}
        names = [f"{kind}_token_id" for kind in ("vision_start", "vision_end", "video", "image")]
        config = getattr(transformers, f"{name}Config")(
            text_config=text,
            vision_config=sizes | {"patch_size": 4, "num_position_embeddings": 49} | tower,
            **dict(zip(names, range(VOCABULARY - len(names), VOCABULARY), strict=True)),
        )
        _save(folder, config, QWEN_MARKERS, _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"))
        fields = {"size": {"shortest_edge": 4 * 8 * 8, "longest_edge": 48 * 8 * 8}, "patch_size": 4}
        fields |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_processor_type": "Qwen2VLImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(fields))
    return folder


def gemma3(root, window=21):
    """An image is 16 tokens, each the mean of 3 by 3 patches."""
    if not (folder := root / f"gemma3-{window}").exists():
        layers = ["sliding_attention", "full_attention", "sliding_attention"]
        text = {"hidden_size": 96, "head_dim": 32, "num_hidden_layers": 3, "layer_types": layers}
        tower = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.Gemma3Config(
            text_config=_TEXT | text | {"sliding_window": window, "query_pre_attn_scalar": 100},
            vision_config=tower | {"image_size": 50, "patch_size": 4, "vision_use_head": False},
            mm_tokens_per_image=16,
            boi_token_index=VOCABULARY - 3,
            eoi_token_index=VOCABULARY - 2,
            image_token_index=IMAGE_TOKEN,
        )
        template = _TEMPLATE.replace("IMAGE", "<start_of_image>").replace(
            ": ", ": {{ m.content if m.content is string }}"
        )
        _save(folder, config, GEMMA_MARKERS, template)
        fields = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 50, "width": 50}}
        (folder / "preprocessor_config.json").write_text(json.dumps(fields | {"do_pan_and_scan": None}))
    return folder


_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
"""Gate and up together are square, so only the down stack tells which way round both are saved."""
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
_HYBRID |= {"linear_value_head_dim": 16, "head_dim": 64}
_HYBRID |= {"rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48}
MODELS = {
    "smolvlm": smolvlm,
    "ernie-vl": ernie_vl,
    "qwen3-vl": functools.partial(qwen, "Qwen3VL", {"num_hidden_layers": 3}, {"deepstack_visual_indexes": [0, 1]}),
    # DeepStack reaches the last block of its tower, and the last layer of its text model.
    "qwen3-vl-moe": functools.partial(qwen, "Qwen3VLMoe", _EXPERTS, {"deepstack_visual_indexes": [2, 0]}),
    "qwen3.5": functools.partial(qwen, "Qwen3_5", _HYBRID, {"depth": 1}),
    "qwen3.5-moe": functools.partial(qwen, "Qwen3_5Moe", _HYBRID_EXPERTS, {"depth": 1}),
    "gemma3": gemma3,
}
"""Each writes its checkpoint under a folder, once."""
_QUICK = ("smolvlm", "ernie-vl", "qwen3-vl", "qwen3.5", "gemma3")


def kinds(quick=_QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in MODELS]


def _save(folder, config, markers, template):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        is_gain = name.endswith("weight") and weight.ndim == 1
        deviation = 1.2 * weight[0].numel() ** -0.5 if weight.ndim >= 4 else 1.2 * weight.shape[-1] ** -0.5
        weight.data.normal_(float(is_gain), deviation if weight.ndim > 1 else 0.3)
        if name.endswith("A_log"):  # so that a state remembers an image
            weight.data -= 3
    model.save_pretrained(folder)
    tokenizer = stand_in(VOCABULARY - len(markers))
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def picture(seed, width, height, format="PNG", mode="RGB", **options):
    """Blotches of colour under noise."""
    from PIL import Image

    random, file = np.random.default_rng(seed), io.BytesIO()
    blotches = Image.fromarray(random.integers(224, size=(4, 4, 4), dtype=np.uint8)).resize((width, height))
    pixels = np.minimum(blotches, 223) + random.integers(32, size=(height, width, 4), dtype=np.uint8)
    Image.fromarray(pixels if "A" in mode else pixels[..., :3]).convert(mode).save(file, format, **options)
    return file.getvalue()


def image_part(file):
    """A message's part, from a file or a URL."""
    url = file if isinstance(file, str) else f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def their_image_processor(folder):
    """The one that resizes with pillow."""
    file = next(filter(Path.exists, [folder / "preprocessor_config.json", folder / "processor_config.json"]))
    fields = json.loads(file.read_text())
    name = fields.get("image_processor", fields)["image_processor_type"]
    return getattr(transformers, f"{name}Pil").from_pretrained(folder)


def their_pixels(folder, files):
    """The model's arguments for these images."""
    processor = their_image_processor(folder)
    images = opened(files)
    is_nested = isinstance(processor, transformers.Idefics3ImageProcessorPil)
    inputs = processor([images] if is_nested else images, return_tensors="pt")
    return {name: value for name, value in inputs.items() if name not in ("rows", "cols", "num_crops")}


def their_processor(folder):
    """Of SmolVLM, Qwen or Gemma. Qwen's wants a processor for videos, which needs torchvision and is never used."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if kind == "idefics3":
        return transformers.Idefics3Processor.from_pretrained(folder)
    images = their_image_processor(folder)
    if kind == "gemma3":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_GEMMA_TOKENS)
        return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer, None, chat_template=tokenizer.chat_template)


def opened(files):
    from PIL import Image, ImageOps

    return [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
