"""The model that an application started with, which every replica keeps to, whenever and wherever it starts.

The engine's config is made once, so it has the model's config, a hub model's commit and the adapters' digests of that
moment. The rest is in Ray's key-value store, which outlives every replica and Redis, under a name that is new for each
start: a copy of the tokenizer's files, and the hash of the weights, which the first worker to load them puts there.
"""

import hashlib
import io
import secrets
import tempfile
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from ray.experimental import internal_kv

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError

_COPIED = (
    *("config.json", "generation_config.json", "*processor_config.json", "*quant*_config.json"),
    *("tokenizer*", "*.model", "vocab.*", "merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
"""All that is read from a model's folder, but for the weights."""


@dataclass(frozen=True)
class ModelSnapshot:
    engine_config: EngineConfig
    start: str
    """Names this start of the application."""
    files: str | None
    """The hash of the copied files' archive. None for a built-in shape."""
    tokenizer_files: str | None
    """The same for a tokenizer that is not the model's own."""

    def config_here(self) -> EngineConfig:
        """With this node's copy of the tokenizer's files, and the weights' hashes as far as they are known."""
        source = self.engine_config.source
        if self.files:
            source = replace(source, folder=_unpack(self.files))
        if self.tokenizer_files:
            source = replace(source, other_tokenizer=_unpack(self.tokenizer_files))
        draft = self.engine_config.draft and replace(self.engine_config.draft, start_digest=self._get("draft"))
        eagle3 = self.engine_config.eagle3 and replace(self.engine_config.eagle3, digest=self._get("draft"))
        return replace(self.engine_config, source=source, draft=draft, eagle3=eagle3, start_digest=self._get("weights"))

    def hold_digests(self, weights: str, draft: str | None) -> None:
        """Record what a worker has loaded. Raises if another, that started at the same time, has recorded others."""
        config = self.engine_config
        drafter = config.draft.source if config.draft else config.eagle3
        for name, source, digest in ("weights", config.source, weights), ("draft", drafter, draft):
            if source and digest:
                self._put(name, digest)
                if self._get(name) != digest:
                    raise BatonError(
                        f"The weights in {source.origin} are not those that the cluster's "
                        "first worker loaded. Give every node the same files."
                    )

    def note_started(self, deployment: str) -> None:
        self._put(f"started:{deployment}", "yes")

    def has_started(self, deployment: str) -> bool:
        """Whether any of its replicas ever has."""
        return bool(self._get(f"started:{deployment}"))

    def _get(self, name: str) -> str | None:
        value = internal_kv._internal_kv_get(f"baton:1:start:{self.start}:{name}")
        return value.decode() if value else None

    def _put(self, name: str, value: str) -> None:
        internal_kv._internal_kv_put(f"baton:1:start:{self.start}:{name}", value, overwrite=False)


def snapshot_model(engine_config: EngineConfig) -> ModelSnapshot:
    """Needs a running Ray."""
    source = engine_config.source
    files = _store(source.folder) if source.folder else None
    tokenizer_files = _store(source.other_tokenizer) if source.other_tokenizer else None
    return ModelSnapshot(engine_config, secrets.token_hex(8), files, tokenizer_files)


def _store(folder: Path) -> str:
    """The same files give the same archive, so that starting again takes no more of the store."""
    paths = sorted({path for pattern in _COPIED for path in folder.glob(pattern) if path.is_file()})
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in paths:
                entry = zipfile.ZipInfo(str(path.relative_to(folder)))
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    except OSError as error:
        raise BatonError(f"Cannot read the model's files: {error}") from None
    name = hashlib.sha256(buffer.getvalue()).hexdigest()[:32]
    internal_kv._internal_kv_put(f"baton:1:files:{name}", buffer.getvalue(), overwrite=False)
    return name


def _unpack(name: str) -> Path:
    """Into a folder among Ray's own files, which goes when they do."""
    stored = internal_kv._internal_kv_get(f"baton:1:files:{name}")
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir(), context.get_session_name())
    folder = session / f"baton-model-{name}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=session) as scratch, zipfile.ZipFile(io.BytesIO(stored)) as archive:
            whole = Path(scratch, "model")
            archive.extractall(whole)
            try:
                whole.rename(folder)
            except OSError:
                if not folder.exists():  # else another replica was first
                    raise
    return folder
