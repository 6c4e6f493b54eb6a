"""Moves blocks between KV pools. It knows bytes, not models. A reader pulls: only a pool's owner writes to it."""
