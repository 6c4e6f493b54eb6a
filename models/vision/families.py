"""The models that see. A new one is a file and a line here."""

from collections.abc import Callable
from pathlib import Path

from batonserve.models.config_json import Json, read_json
from batonserve.models.vision.ernie import read_ernie
from batonserve.models.vision.gemma3 import read_gemma3
from batonserve.models.vision.interface import Vision
from batonserve.models.vision.qwen3 import read_qwen3_5, read_qwen3_vl
from batonserve.models.vision.smolvlm import read_smolvlm
from batonserve.models.vision.tower import Section

FAMILIES: dict[str, Callable[[Section, Section], Vision]] = {
    "idefics3": read_smolvlm,
    "smolvlm": read_smolvlm,
    "ernie4_5_vl_moe": read_ernie,
    "ernie4_5_moe_vl": read_ernie,
    "qwen3_vl": read_qwen3_vl,
    "qwen3_vl_moe": read_qwen3_vl,
    "qwen3_5": read_qwen3_5,
    "qwen3_5_moe": read_qwen3_5,
    "gemma3": read_gemma3,
}
"""By `model_type`. Each is given config.json and the image processor's settings."""


def read_vision(config: Json, folder: Path | None) -> Vision | None:
    """None too for a config that names the class of the text model alone."""
    read = FAMILIES.get(str(config.get("model_type")))
    if not read or config["architectures"][0].endswith("ForCausalLM"):
        return None
    return read(Section("config.json", config), _image_processor(folder))


def _image_processor(folder: Path | None) -> Section:
    """transformers 5 nests its settings in the processor's, and earlier releases gave them a file."""

    def read(name: str) -> Section:
        return Section(name, read_json(folder / name) if folder and (folder / name).exists() else {})

    processor = read("processor_config.json")
    return processor.section("image_processor") if "image_processor" in processor else read("preprocessor_config.json")
