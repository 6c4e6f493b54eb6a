"""Opens a model's weights for a rank, and refuses files that are not the ones that were meant.

It takes no memory of the device and waits for no other rank, so a process that it refuses can try again.
"""

from dataclasses import dataclass
from pathlib import Path

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.messages import differing_fields
from batonserve.models.config_json import read_json
from batonserve.models.heads.eagle3 import Eagle3Weights
from batonserve.models.identity import config_identity
from batonserve.models.loading.base_tables import BaseTables
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.checkpoint_weights import CheckpointWeights
from batonserve.models.loading.config_reader import read_config
from batonserve.models.loading.gguf.folder import INDEX
from batonserve.models.loading.host_weights import HostWeights
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.pytorch_bin import PYTORCH_BIN
from batonserve.models.loading.weights import DummyWeights, Weights

Origin = str | HostWeights | None
"""A folder, a trainer's tensors, or None for the weights of the start."""
Stamps = dict[Path, tuple[int, ...]]
"""For each file, what any write to it changes."""


@dataclass(frozen=True)
class OpenWeights:
    weights: Weights
    origin: Origin
    stamps: Stamps
    """From before the weights were hashed."""
    base_tables: BaseTables
    """It has hashes only on a rank that reads adapters."""

    @property
    def digest(self) -> str:
        return self.weights.fingerprint

    def check_unchanged(self) -> None:
        """The files are mapped, so after a write to one, what was read need not be what was hashed."""
        if changed := [file for file, stamp in self.stamps.items() if _stamp(file) != stamp]:
            raise BatonError(f"{changed[0]} changed while it was being loaded. Load it again once it is whole.")


@dataclass(frozen=True)
class OpenHead:
    """An EAGLE-3 head's weights, and the kernels for its attention's sizes."""

    kernels: Kernels
    weights: OpenWeights


def open_head(engine_config: EngineConfig, kernels: Kernels) -> OpenHead:
    head = engine_config.eagle3
    assert head, "only such a head has weights of its own"
    if engine_config.settings.load_format == "dummy":
        weights = DummyWeights(kernels, engine_config.settings.seed + 1)
        return OpenHead(kernels, OpenWeights(weights, None, {}, BaseTables(tied=False)))
    path = head.fetch_weights()
    stamps = {file: _stamp(file) for file in [*_weight_files(path), path / PYTORCH_BIN]}
    opened = OpenWeights(Eagle3Weights(kernels, path, head.config), None, stamps, BaseTables(tied=False))
    _check_digest(opened, head.origin, head.digest)
    return OpenHead(kernels, opened)


def open_first_weights(engine_config: EngineConfig, kernels: Kernels) -> OpenWeights:
    """Those that a rank starts with. A trainer's come from a peer, once the worker has joined."""
    first = engine_config.chosen_weights.for_start(engine_config.start_digest)
    digest = engine_config.start_digest if first.pushed else first.digest
    return open_weights(engine_config, kernels, first.folder, digest)


def open_weights(engine_config: EngineConfig, kernels: Kernels, origin: Origin, digest: str | None) -> OpenWeights:
    """They must have the `digest`, if there is one."""
    settings = engine_config.settings
    source = engine_config.source
    if origin is None and (settings.load_format == "dummy" or not source.folder):
        dummy = DummyWeights(kernels, settings.seed, engine_config.format)
        return OpenWeights(dummy, None, {}, BaseTables(source.config.tied))
    if origin and source.config.quantized:
        raise BatonError("A quantised checkpoint's weights cannot be replaced in place. Start new workers.")
    if settings.speculative_config and settings.speculative_config.synthetic_acceptance_length:
        raise BatonError(
            "synthetic_acceptance_length changes the answers, so these workers take no real weights. "
            "Start new ones without it."
        )
    if isinstance(origin, HostWeights):
        return _open_tensors(engine_config, kernels, origin, digest)
    return _open_files(engine_config, kernels, origin, digest)


def _open_tensors(engine_config: EngineConfig, kernels: Kernels, given: HostWeights, digest: str | None) -> OpenWeights:
    config = engine_config.source.config
    weights = CheckpointWeights(kernels, given.arrays, config, "torch", engine_config.format, shows_progress=False)
    weights.start_hashing(given.digest)
    if given.is_finite:
        weights.take_as_finite()
    if digest and weights.fingerprint != digest:
        raise BatonError(
            f"The weights have changed on their way: their hash is {weights.fingerprint:.12}, not {digest:.12}."
        )
    return OpenWeights(weights, given, {}, _base_tables(engine_config, given.arrays, "torch", None))


def _open_files(engine_config: EngineConfig, kernels: Kernels, folder: str | None, digest: str | None) -> OpenWeights:
    source = engine_config.source
    path = Path(folder) if folder else source.fetch_weights()
    config = read_config(path, source.overrides)
    place = folder or source.origin
    if differing := differing_fields(config_identity(config), source.identity):
        raise BatonError(f"The config in {place} differs from that of the model that is served in {differing}.")
    stamps = {file: _stamp(file) for file in _weight_files(path)}
    arrays = open_checkpoint(path)
    layout = engine_config.settings.checkpoint_layout
    weights = CheckpointWeights(kernels, arrays, config if folder else source.config, layout, engine_config.format)
    opened = OpenWeights(weights, folder, stamps, _base_tables(engine_config, arrays, layout, path))
    _check_digest(opened, place, digest)
    return opened


def _base_tables(engine_config: EngineConfig, arrays: Arrays, layout: str, folder: Path | None) -> BaseTables:
    """They are hashed now, since what the `arrays` came from may be gone when an adapter is loaded."""
    config = engine_config.source.config
    if not engine_config.settings.adapts or engine_config.shard.rank:
        return BaseTables(config.tied)

    def reopen() -> Arrays:
        return standardise(open_checkpoint(folder), config, layout) if folder and _weight_files(folder) else {}

    return BaseTables.of(standardise(arrays, config, layout), config, engine_config.dtype, reopen)


def _check_digest(opened: OpenWeights, place: str, digest: str | None) -> None:
    found = opened.digest  # even without a `digest`, so that `check_unchanged` covers the hashing
    if digest and found != digest:
        chosen = opened.origin
        meant = "were checked when the folder was chosen" if chosen else "the cluster started with"
        other_cure = "choose others with `baton weights`" if chosen else "start the cluster again on the new ones"
        raise BatonError(
            f"The weights in {place} are not those that {meant} (their hash is {found:.12}, not {digest:.12}). "
            f"Put those back, or {other_cure}."
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [Path(name) for name, *_ in read_json(folder / INDEX)["files"]]
    return [*folder.glob("*.safetensors"), *folder.glob("*.pdparams")]


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
