"""Finds a model: a folder, a GGUF file, a name on the Hugging Face hub, or a built-in shape."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import hub_weight_patterns
from batonserve.models.loading.config_reader import describe_model, read_raw_config
from batonserve.models.loading.gguf.files import hub_error, names_hub_file, on_disk, on_hub
from batonserve.models.loading.gguf.folder import INDEX, describe
from batonserve.models.loading.overrides import NO_OVERRIDES, Overrides, new_keys
from batonserve.models.loading.pooling_files import module_files
from batonserve.models.loading.shapes import SHAPES

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WITHOUT_EFFECT = ("is_matryoshka", "matryoshka_dimensions", "method")
"""Overrides that vLLM needs for pooling models, and Baton does not: any embedding can be cut short."""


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
    overrides: Overrides = NO_OVERRIDES
    """`config` has them already. They hold for any other weights that the model is given."""
    download_dir: str | None = None
    other_tokenizer: Path | None = None
    """The folder of a tokenizer that takes the place of the model's own."""

    @property
    def tokenizer_folder(self) -> Path | None:
        return self.other_tokenizer or self.folder

    def download_weights(self) -> None:
        """Of a hub model that was found without them. A GGUF model's came with its config."""
        if self.commit and self.folder and not (self.folder / INDEX).exists():
            patterns = [*SMALL_FILES, *hub_weight_patterns(self.origin, self.folder)]
            download(self.origin, patterns, self.commit, self.download_dir)

    def fetch_weights(self) -> Path:
        """The folder that has them now. A hub model's are downloaded if they are missing, from the same commit."""
        folder = find_model(self.origin, False, True, self.commit, self.overrides, self.download_dir).folder
        assert folder, "a shape is refused without dummy weights"
        return folder

    def check_overrides(self) -> None:
        """A key that the config lacks and that Baton does not read is a slip, or asks for what Baton does not do."""
        if not self.overrides.config:
            return
        raw = _raw_config(self.folder, self.origin)
        unread = []
        for key, others in new_keys(raw, self.overrides.config):
            with suppress(BatonError):  # then the others need it
                without = describe_model(raw, self.folder, replace(self.overrides, config=others))
                if vars(without) == vars(self.config) and key not in _WITHOUT_EFFECT:
                    unread.append(key)
        if unread:
            raise BatonError(
                f"--hf-overrides has {', '.join(unread)}, which the model's config.json lacks and which would change "
                "nothing in Baton. Check the spelling, or leave it out."
            )

    def as_argument(self) -> str:
        """For `reopen_model`."""
        tokenizer = self.other_tokenizer and str(self.other_tokenizer)
        return json.dumps([str(self.folder or self.origin), tokenizer, asdict(self.overrides)])


def reopen_model(argument: str) -> ModelSource:
    """In a child process that needs a model's vocabulary and end tokens, and neither its weights nor its pooling."""
    model, tokenizer, overrides = json.loads(argument)
    source = find_model(model, dummy=True, overrides=Overrides(**overrides | {"runner": "generate"}))
    return replace(source, other_tokenizer=Path(tokenizer) if tokenizer else None)


def find_model(
    model: str,
    dummy: bool,
    weights: bool = True,
    revision: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
    download_dir: str | None = None,
) -> ModelSource:
    """Download what is missing. The config comes first, so that a model we cannot run costs no large download.

    A GGUF model is the exception: its config is in the file that has its weights.
    """

    def read(folder: Path | None, origin: str, commit: str | None = None) -> ModelSource:
        config = describe_model(_raw_config(folder, origin), folder, overrides)
        return ModelSource(config, folder, origin, commit, config_identity(config), overrides, download_dir)

    if here := _find_here(model, dummy):
        if revision:
            raise BatonError(
                f"--revision is for a model on the Hugging Face hub, and {model} is not one. Leave it out."
            )
        return read(*here)
    # Repositories of GGUF files often have the original's config.json too.
    if (names_hub_file(model) or "gguf" in model.lower()) and (found := on_hub(model, revision, download_dir)):
        return read(describe(found.files), found.name, found.commit)
    folder = _download_small_files(model, revision, download_dir)
    commit = folder.name
    if not (folder / "config.json").exists() and (found := on_hub(model, commit, download_dir)):
        return read(describe(found.files), found.name, found.commit)
    if overrides.runner != "generate" and (nested := module_files(folder)):
        download(model, nested, commit, download_dir, subfolders=True)
    source = read(folder, model, commit)
    if weights and not dummy:
        source.download_weights()
    return source


def find_small_files(name: str, revision: str | None, download_dir: str | None) -> Path:
    """A folder with a tokenizer or a generation config. Of a repository on the hub, no weights are downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise BatonError(f"A revision is for a name on the Hugging Face hub, and {name} is a folder.")
        return folder.resolve()
    if name.startswith(("/", ".", "~")) or folder.exists():
        raise BatonError(f"{name} is not a folder.")
    return _download_small_files(name, revision, download_dir)


def _find_here(model: str, dummy: bool) -> tuple[Path | None, str] | None:
    """Its folder and its origin. None for what can only be a name on the hub."""
    if files := on_disk(model):
        return describe(files), str(files[0].parent.resolve() / files[0].name)
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve(), str(folder.resolve())
    if model.lower() in SHAPES:
        if not dummy:
            raise BatonError(f"{model} is a shape without weights. Add --load-format dummy, or name a checkpoint.")
        return None, model
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise BatonError(f"{model} is not a folder or a GGUF file.")
    return None


def _raw_config(folder: Path | None, origin: str) -> Json:
    return read_raw_config(folder) if folder else SHAPES[origin.lower()]


def _download_small_files(name: str, revision: str | None, download_dir: str | None) -> Path:
    return download(name, SMALL_FILES, _commit(name, revision, download_dir), download_dir)


def _commit(name: str, revision: str | None, download_dir: str | None) -> str | None:
    """The commit of the config, if there is one. A branch may move, and a mirror's may point at what it lacks."""
    from huggingface_hub import file_exists, hf_hub_download

    if revision and _COMMIT.fullmatch(revision):
        return revision
    with suppress(Exception):  # `download` then finds the model on disk, or names the cause
        # Without a network this fails at once, and a download would retry.
        if file_exists(name, "config.json", revision=revision):
            return Path(hf_hub_download(name, "config.json", revision=revision, cache_dir=download_dir)).parent.name
    return revision


def download(
    name: str,
    patterns: list[str],
    revision: str | None = None,
    download_dir: str | None = None,
    subfolders: bool = False,
) -> Path:
    """The folder that it gives is named after the commit."""
    from huggingface_hub import snapshot_download

    fetch = partial(
        snapshot_download,
        name,
        revision=revision,
        cache_dir=download_dir,
        allow_patterns=patterns,
        ignore_patterns=None if subfolders else ["*/*"],
    )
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
