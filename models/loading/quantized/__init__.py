"""Quantisation: the formats, rounding to them, and the checkpoints that hold them."""
