"""Where a family's checkpoints keep their head for multi-token prediction (MTP)."""

from dataclasses import dataclass

from batonserve.models.layers.layer import Layer


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    """The texts are the stems of tensors' names. Its norms are of the kind that the model's final one is."""

    layer: Layer
    block: str
    """Of the layer."""
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str
    projection_bias: bool = False
