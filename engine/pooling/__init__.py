"""Turns hidden states into embeddings and scores."""
