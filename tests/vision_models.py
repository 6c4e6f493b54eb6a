"""Small random checkpoints of the models that see, pictures to show them, and transformers' view of both."""

import base64
import io
import json

import numpy as np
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
IMAGE_TOKEN = VOCABULARY - 1
"""Of both models, whose markers are their last tokens."""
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


def _save(folder, config, markers, template):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        is_gain = name.endswith("weight") and weight.ndim == 1
        deviation = 1.2 * weight[0].numel() ** -0.5 if weight.ndim == 4 else 1.2 * weight.shape[-1] ** -0.5
        weight.data.normal_(float(is_gain), deviation if weight.ndim > 1 else 0.3)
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


def their_pixels(folder, files):
    """The model's arguments for these images, from the processors that resize with pillow."""
    from PIL import Image, ImageOps

    is_ernie = "ernie" in json.loads((folder / "config.json").read_text())["model_type"]
    kind = transformers.Ernie4_5_VLMoeImageProcessorPil if is_ernie else transformers.Idefics3ImageProcessorPil
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    return dict(kind.from_pretrained(folder)(images if is_ernie else [images], return_tensors="pt"))
