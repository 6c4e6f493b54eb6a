"""Finds an EAGLE-3 head's files, in a folder or on the hub."""

from dataclasses import dataclass
from pathlib import Path

from batonserve.models.config import ModelConfig
from batonserve.models.config_json import read_json
from batonserve.models.heads.eagle3_config import Eagle3Config, read_eagle3
from batonserve.models.loading.pytorch_bin import PYTORCH_BIN
from batonserve.models.loading.source import download, find_small_files


@dataclass(frozen=True)
class Eagle3Source:
    config: Eagle3Config
    origin: str = ""
    """A whole path or a name on the hub. A head without one has dummy weights."""
    commit: str | None = None
    """Of a head on the hub."""
    download_dir: str | None = None
    digest: str | None = None
    """The hash that its weights must have, once a worker of the cluster has loaded them."""

    def fetch_weights(self) -> Path:
        """The folder that has them. Of a repository with both formats, only the safetensors are downloaded."""
        if not self.commit:
            return find_small_files(self.origin, None, self.download_dir)
        folder = download(self.origin, ["*.json", "*.safetensors"], self.commit, self.download_dir)
        if any(folder.glob("*.safetensors")):
            return folder
        return download(self.origin, [PYTORCH_BIN], self.commit, self.download_dir)


def find_eagle3(name: str, revision: str | None, download_dir: str | None, target: ModelConfig) -> Eagle3Source:
    folder = find_small_files(name, revision, download_dir)
    config = read_eagle3(read_json(folder / "config.json"), target)
    if Path(name).expanduser().is_dir():
        return Eagle3Source(config, str(folder))
    return Eagle3Source(config, name, folder.name, download_dir)
