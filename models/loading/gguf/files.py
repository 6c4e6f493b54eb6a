"""Tells which GGUF files a model's name means, on disk or on the Hugging Face hub."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from batonserve.errors import BatonError

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))", re.IGNORECASE)


@dataclass(frozen=True)
class HubFiles:
    name: str
    """As OWNER/REPOSITORY/FILE, which needs no listing to be found again."""
    commit: str
    files: list[Path]


def shards(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (found := _SHARD.fullmatch(name)):
        return [name]
    stem, number, count, suffix = found.groups()
    if not 1 <= int(number) <= int(count):
        raise BatonError(f"{name} cannot be shard {int(number)} of {int(count)}.")
    return [f"{stem}-{index:05}-of-{count}{suffix}" for index in range(1, int(count) + 1)]


def on_disk(model: str) -> list[Path] | None:
    """None for anything else, and for a folder that also has weights of another kind. Links are not followed: the
    hub's cache keeps a shard's name only on its link."""
    path = Path(model).expanduser().absolute()
    if path.is_dir():
        names = _models(file.name for file in path.iterdir())
        if not names or any(path.glob("*.safetensors")) or any(path.glob("*.pdparams")):
            return None
        path /= _only(names, model, "Name the file")
    elif not (path.is_file() and _is_gguf(path)):
        if _is_named_gguf(model) and (model.startswith(("/", ".", "~")) or not _ON_HUB.fullmatch(model)):
            raise BatonError(f"There is no file {model}. One on the hub is named as OWNER/REPOSITORY/FILE.gguf.")
        return None
    files = [path.with_name(name) for name in shards(path.name)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise BatonError(
            f"{path.parent} lacks {len(missing)} of the model's {len(files)} shards, such as {missing[0]}."
        )
    return files


def names_hub_file(model: str) -> bool:
    return bool(_ON_HUB.fullmatch(model))


def on_hub(model: str, revision: str | None, download_dir: str | None = None) -> HubFiles | None:
    """Download one model's files and no others. None for a plain repository that has no GGUF model."""
    import huggingface_hub

    repository, tag, file = found.groups() if (found := _ON_HUB.fullmatch(model)) else (model, None, None)
    try:
        if not file:
            names = _models(_list(repository, revision, download_dir))
            if not (names or tag):
                return None
            file = _only(_tagged(names, tag, repository), model, f"Name one, as {repository}:TYPE or {repository}/FILE")
        first, *later = shards(file)
        place: dict[str, Any] = {"cache_dir": download_dir} if download_dir else {}
        fetch = partial(huggingface_hub.hf_hub_download, repository, **place)
        path = Path(fetch(first, revision=revision))
        commit = path.parents[first.count("/")].name  # a branch may move between two shards
        others = [Path(fetch(name, revision=commit)) for name in later]
        return HubFiles(f"{repository}/{first}", commit, [path, *others])
    except BatonError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise hub_error(model, revision, error) from error


def hub_error(model: str, revision: str | None, error: Exception) -> BatonError:
    cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
    which = f" at the revision {revision}" if revision else ""
    return BatonError(f"{model} is not a folder, and could not be fetched from the Hugging Face hub{which}: {cause}")


def _list(repository: str, revision: str | None, download_dir: str | None) -> list[str]:
    """Without the hub, what was downloaded from it before."""
    from huggingface_hub import constants, list_repo_files

    try:
        return list(list_repo_files(repository, revision=revision))
    except Exception:
        snapshots = Path(
            download_dir or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots"
        )
        if names := [str(file.relative_to(root)) for root in snapshots.glob("*") for file in root.rglob("*")]:
            return names
        raise


def _tagged(names: list[str], tag: str | None, repository: str) -> list[str]:
    """The tag ends the name, so that Q4_K means no Q4_K_M, and F16 no BF16."""
    ending = re.compile(rf"(^|[-_./]){re.escape(tag or '')}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    if tag and not (chosen := list(filter(ending.search, names))):
        raise BatonError(f"{repository} has no GGUF file of the type {tag}. It has: {', '.join(names) or 'none'}.")
    return chosen if tag else names


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each. Repositories keep image encoders and calibration data in this format too."""
    return sorted({shards(n)[0] for n in names if _is_named_gguf(n) and not re.search(r"mmproj|imatrix\.gguf$", n)})


def _only(names: list[str], model: str, remedy: str) -> str:
    if len(names) > 1:
        raise BatonError(f"{model} has {len(names)} GGUF models. {remedy}: {', '.join(names)}.")
    return names[0]


def _is_named_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    try:
        with path.open("rb") as file:
            return _is_named_gguf(path.name) or file.read(4) == b"GGUF"
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error}") from None
