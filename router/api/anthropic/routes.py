"""Anthropic's Messages API."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from batonserve.router.api.generation import Generation


class AnthropicRoutes:
    def __init__(self, generation: Generation) -> None:
        self.posts: dict[str, tuple[Callable[..., Any], Any]] = {}

    def add_to(self, app: FastAPI) -> None:
        """All but its `posts`."""
