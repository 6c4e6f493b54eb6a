"""Finds the model that the settings describe: its checkpoint, their overrides, and a tokenizer from elsewhere."""

from dataclasses import replace
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.config_json import Json, read_json
from batonserve.models.loading.overrides import Overrides
from batonserve.models.loading.source import ModelSource, find_model, find_small_files
from batonserve.models.loading.tokenizer_files import FILES, has_tokenizer
from batonserve.settings import Settings


def find_served_model(settings: Settings) -> ModelSource:
    """Downloads no weights, unless they are in a GGUF file."""
    overrides = Overrides(settings.hf_overrides or {}, _other_generation_config(settings), settings.runner)
    dummy = settings.load_format == "dummy"
    source = find_model(settings.model, dummy, False, settings.revision, overrides, settings.download_dir)
    source.check_overrides()
    if settings.skip_tokenizer_init and source.config.pooling:
        raise BatonError("A pooling model's tokenizer frames its inputs, so leave --skip-tokenizer-init out.")
    if settings.skip_tokenizer_init:
        return source
    return replace(source, other_tokenizer=_other_tokenizer(settings))


def _other_generation_config(settings: Settings) -> Json | None:
    if settings.generation_config in ("auto", "none"):
        return None
    try:
        folder = find_small_files(settings.generation_config, None, settings.download_dir)
        return read_json(folder / "generation_config.json")
    except BatonError as error:
        raise BatonError(
            f"--generation-config takes auto, vllm, or a folder with a generation_config.json. {error}"
        ) from None


def _other_tokenizer(settings: Settings) -> Path | None:
    """The model's own name means the model's own commit, unless the tokenizer has a revision too."""
    name = settings.tokenizer or settings.model
    if name == settings.model and settings.tokenizer_revision in (None, settings.revision):
        return None
    try:
        folder = find_small_files(name, settings.tokenizer_revision, settings.download_dir)
    except BatonError as error:
        raise BatonError(f"Cannot find the tokenizer. {error}") from None
    if not has_tokenizer(folder):
        raise BatonError(f"--tokenizer is {name}, which has none of {', '.join(FILES)}.")
    return folder
