"""Finds a model: a folder, a GGUF file, a name on the Hugging Face hub, or a built-in shape."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.config import ModelConfig, parse_config, read_config
from batonserve.models.gguf.files import hub_error, names_hub_file, on_disk, on_hub
from batonserve.models.gguf.folder import describe
from batonserve.models.shapes import SHAPES

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    config: ModelConfig
    folder: Path | None
    """None for a built-in shape. For GGUF files, the folder that describes them."""


def find_model(model: str, dummy: bool, weights: bool = True) -> ModelSource:
    """Download what is missing. The config comes first, so that a model we cannot run costs no large download.

    A GGUF model is the exception: its config is in the file that has its weights.
    """
    if files := on_disk(model):
        return _from_gguf(files)
    folder = Path(model).expanduser()
    if folder.is_dir():
        return ModelSource(read_config(folder), folder.resolve())
    if model.lower() in SHAPES:
        if not dummy:
            raise BatonError(f"{model} is a shape without weights. Add --load-format dummy, or name a checkpoint.")
        return ModelSource(parse_config(SHAPES[model.lower()], {}), None)
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise BatonError(f"{model} is not a folder or a GGUF file.")
    # Repositories of GGUF files often have the original's config.json too.
    if (names_hub_file(model) or "gguf" in model.lower()) and (files := on_hub(model)):
        return _from_gguf(files)
    commit = _commit(model)
    folder = download(model, SMALL_FILES, commit)
    if not (folder / "config.json").exists() and (files := on_hub(model)):
        return _from_gguf(files)
    config = read_config(folder)
    if weights and not dummy:
        folder = download(model, [*SMALL_FILES, "model*.safetensors", "model_state*.pdparams"], commit)
    return ModelSource(config, folder)


def _from_gguf(files: list[Path]) -> ModelSource:
    folder = describe(files)
    return ModelSource(read_config(folder), folder)


def _commit(name: str) -> str | None:
    """The commit of the config, if there is one. A branch may move, and a mirror's may point at what it lacks."""
    from huggingface_hub import file_exists, hf_hub_download

    with suppress(Exception):  # `download` then finds the model on disk, or names the cause
        if file_exists(name, "config.json"):  # without a network this fails at once, and a download would retry
            return Path(hf_hub_download(name, "config.json")).parent.name
    return None


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder that it gives is named after the commit."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise hub_error(name, error) from error
