"""Embeddings and reranking."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from batonserve.router.api.generation import Generation
from batonserve.router.control.controller import Controller


class PoolingRoutes:
    def __init__(self, generation: Generation, controller: Controller) -> None:
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {}

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""
