"""Tries a model's tokenizer, template and sampling defaults once, before any ingress depends on them."""

from collections.abc import Callable

from batonserve.engine.config import EngineConfig
from batonserve.router.text.output_formats import OutputFormats
from batonserve.router.text.sampling_defaults import sampling_defaults
from batonserve.router.text.tokenizer import Tokenizer


def announce_formats(engine_config: EngineConfig, say: Callable[[str], None]) -> None:
    """Say how tool calls and reasoning will be read. Raises for what no ingress could start with."""
    tokenizer = Tokenizer.of(engine_config)
    sampling_defaults(engine_config)
    if tokenizer.is_loaded and not engine_config.source.config.pooling:
        say(OutputFormats.choose(tokenizer, engine_config.settings).describe())
