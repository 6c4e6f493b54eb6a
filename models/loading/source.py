"""Finds a model: a folder, a GGUF file, a name on the Hugging Face hub, or a built-in shape."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.config import ModelConfig
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import hub_weight_patterns
from batonserve.models.loading.config_reader import parse_config, read_config
from batonserve.models.loading.gguf.files import hub_error, names_hub_file, on_disk, on_hub
from batonserve.models.loading.gguf.folder import describe
from batonserve.models.loading.shapes import SHAPES

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class ModelSource:
    config: ModelConfig
    folder: Path | None
    """None for a built-in shape. For GGUF files, the folder that describes them."""
    origin: str
    """What finds the model again: a whole path, or its name on the hub."""
    commit: str | None
    """Of a model on the hub."""
    identity: dict[str, str]
    """Of the config, as it was found."""

    def fetch_weights(self) -> Path:
        """The folder that has them now. A hub model's are downloaded if they are missing, from the same commit."""
        folder = find_model(self.origin, dummy=False, revision=self.commit).folder
        assert folder, "a shape is refused without dummy weights"
        return folder


def find_model(model: str, dummy: bool, weights: bool = True, revision: str | None = None) -> ModelSource:
    """Download what is missing. The config comes first, so that a model we cannot run costs no large download.

    A GGUF model is the exception: its config is in the file that has its weights.
    """
    if source := _find_here(model, dummy):
        if revision:
            raise BatonError(
                f"--revision is for a model on the Hugging Face hub, and {model} is not one. Leave it out."
            )
        return source
    # Repositories of GGUF files often have the original's config.json too.
    if (names_hub_file(model) or "gguf" in model.lower()) and (found := on_hub(model, revision)):
        return _read(describe(found.files), found.name, found.commit)
    folder = download(model, SMALL_FILES, _commit(model, revision))
    commit = folder.name
    if not (folder / "config.json").exists() and (found := on_hub(model, commit)):
        return _read(describe(found.files), found.name, found.commit)
    source = _read(folder, model, commit)
    if weights and not dummy:
        download(model, [*SMALL_FILES, *hub_weight_patterns(model, folder)], commit)
    return source


def _find_here(model: str, dummy: bool) -> ModelSource | None:
    """None for what can only be a name on the hub."""
    if files := on_disk(model):
        return _read(describe(files), str(files[0].parent.resolve() / files[0].name))
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _read(folder.resolve(), str(folder.resolve()))
    if model.lower() in SHAPES:
        if not dummy:
            raise BatonError(f"{model} is a shape without weights. Add --load-format dummy, or name a checkpoint.")
        config = parse_config(SHAPES[model.lower()], {})
        return ModelSource(config, None, model, None, config_identity(config))
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise BatonError(f"{model} is not a folder or a GGUF file.")
    return None


def _read(folder: Path, origin: str, commit: str | None = None) -> ModelSource:
    config = read_config(folder)
    return ModelSource(config, folder, origin, commit, config_identity(config))


def _commit(name: str, revision: str | None) -> str | None:
    """The commit of the config, if there is one. A branch may move, and a mirror's may point at what it lacks."""
    from huggingface_hub import file_exists, hf_hub_download

    if revision and _COMMIT.fullmatch(revision):
        return revision
    with suppress(Exception):  # `download` then finds the model on disk, or names the cause
        # Without a network this fails at once, and a download would retry.
        if file_exists(name, "config.json", revision=revision):
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    return revision


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder that it gives is named after the commit."""
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    try:
        return Path(fetch())
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if not _hub_has(name, revision):
            with suppress(Exception):  # for a commit, some versions of the client do not look on disk by themselves
                return Path(fetch(local_files_only=True))
        raise hub_error(name, revision, error) from error


def _hub_has(name: str, revision: str | None) -> bool:
    from huggingface_hub import revision_exists

    try:
        return revision_exists(name, revision or "main")
    except Exception:  # noqa: BLE001 - it cannot be reached
        return False
