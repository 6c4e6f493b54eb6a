"""SmolVLM and Idefics3: Llama, behind the image encoder of `vision/smolvlm.py`."""

from batonserve.models.architectures import Architecture
from batonserve.models.families.llama import biases

SMOLVLM = Architecture(biases, names={"model.text_model.": "model."})
