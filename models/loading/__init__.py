"""Finds a model, and reads its config, weights and tokenizer from the formats that they are published in."""
