"""Reads a LoRA adapter as PEFT saves it."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.messages import Adapter
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD, TABLES
from batonserve.models.adapters import Factors, adaptable_shapes
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json, read_json
from batonserve.models.loading.checkpoint import open_safetensors
from batonserve.models.loading.digest import remembered_digest
from batonserve.models.loading.layouts import standard_name
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.peft_tables import TABLE_ROLES, SavedTables, TableTensor, read_tables
from batonserve.models.loading.quantized.tensors import is_floating
from batonserve.models.loading.source import download

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTORS = {"lora_A.weight": "A", "lora_B.weight": "B"}
_EMBEDDING_FACTORS = {"lora_embedding_A": "A", "lora_embedding_B": "B"}
_UNSUPPORTED = "use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config"
_CHANGE_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"
_GREATEST = 65504
"""What float16 holds."""


@dataclass(frozen=True)
class SavedAdapter:
    factors: Factors
    tables: SavedTables
    """These are views of the `file`."""
    file: Path
    stamp: tuple[int, ...]

    def check_unchanged(self) -> None:
        """After a write to the file, what has been read of the tables need not be what was hashed."""
        if _stamp(self.file) != self.stamp:
            raise BatonError(f"{self.file} has changed while it was being read. Load it again once it is whole.")


def identify(source: str, config: ModelConfig, most_rank: int) -> Adapter:
    """`source` is a folder or a name on the hub. A name is pinned to its commit, which no later push changes."""
    folder = _find(source := os.path.expanduser(source))
    source = str(folder.resolve()) if folder == Path(source) else f"{source.split('@')[0]}@{folder.name}"
    return Adapter(source, read_adapter(str(folder), config, most_rank)[1])


def read_adapter(source: str, config: ModelConfig, most_rank: int) -> tuple[SavedAdapter, str]:
    """With a digest of it that depends on neither the folder nor the order of the file."""
    folder = _find(source)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise BatonError(f"{folder} has no {missing[0]}.")
    options = read_json(folder / CONFIG)
    _check(options)
    stamp = _stamp(folder / WEIGHTS)
    arrays = open_safetensors(folder / WEIGHTS)
    if not arrays:
        raise BatonError(f"{folder / WEIGHTS} has no tensors.")

    shapes = adaptable_shapes(config)
    shapes[EMBED_TOKENS] = config.hidden, config.vocabulary
    shapes[LM_HEAD] = config.vocabulary, config.hidden
    pairs: dict[str, Arrays] = {}
    table_tensors = []
    for key, array in arrays.items():
        module, role = _split(key)
        name = _standard_name(module, config)
        letters = _EMBEDDING_FACTORS if name == EMBED_TOKENS else _FACTORS
        if not is_floating(array):
            raise BatonError(f"The adapter's {key!r:.200} is not of a floating-point type of 16 bits or more.")
        if name in shapes and role in letters:
            pairs.setdefault(module, {})[letters[role]] = np.array(convert(array, "float32"))
        elif name in TABLES and role in TABLE_ROLES:
            table_tensors.append(TableTensor(name, module, role, array))
        else:
            raise BatonError(
                f"The adapter has {key!r:.200}. It may have factors for this model's attention, dense MLPs, embedding "
                "and head, and modules_to_save for only the last two."
            )
    tables = read_tables(table_tensors, options, config)

    factors: Factors = {}
    for module, pair in pairs.items():
        name = _standard_name(module, config)
        factors[name] = _read_factors(module, pair, shapes[name], options, most_rank)
    hashed = {f"{name}.{index}": factor for name, pair in factors.items() for index, factor in enumerate(pair)}
    return SavedAdapter(factors, tables, folder / WEIGHTS, stamp), remembered_digest(hashed | tables.tensors)[:32]


def has_tables(source: str, config: ModelConfig) -> bool:
    """Whether it has more than factors. Only the file's header is read."""
    parts = map(_split, open_safetensors(_find(source) / WEIGHTS))
    return any(role in TABLE_ROLES and _standard_name(module, config) in TABLES for module, role in parts)


def _read_factors(
    module: str, pair: Arrays, shape: tuple[int, int], options: Json, most_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    outputs, inputs = shape
    found_shapes = [pair[letter].shape for letter in sorted(pair)]
    rank = max([*found_shapes[0][:1], 1])
    if found_shapes != [(rank, inputs), (outputs, rank)]:
        raise BatonError(f"The adapter's {module} has factors of {found_shapes}, and is {outputs} by {inputs} here.")
    if rank > most_rank:
        raise BatonError(f"The adapter has rank {rank}, and --max-lora-rank is {most_rank}.")
    factors = pair["A"], pair["B"] * np.float32(_scale(options, module, rank))
    if not all(np.abs(factor).max() <= _GREATEST for factor in factors):
        raise BatonError(f"The adapter's {module} has a value that is not a number, or is beyond {_GREATEST}.")
    return factors


def _split(key: str) -> tuple[str, str]:
    """A tensor's module, and its role there. Both are empty if it has no role that is known."""
    key = key.removeprefix("base_model.model.")
    roles = [role for role in (*_FACTORS, *_EMBEDDING_FACTORS, *TABLE_ROLES) if key.endswith(f".{role}")]
    if not roles:
        return "", ""
    role = max(roles, key=len)
    return key.removesuffix(f".{role}"), role


def _standard_name(module: str, config: ModelConfig) -> str:
    return standard_name(f"{module}.", config).removesuffix(".")


def _stamp(file: Path) -> tuple[int, ...]:
    """What any write to it changes."""
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _find(source: str) -> Path:
    if (folder := Path(source)).is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise BatonError(f"{source} is not a folder.")
    name, _, revision = source.partition("@")
    return download(name, list(FILES), revision or None)


def _check(options: Json) -> None:
    if str(options.get("peft_type", "LORA")).upper() != "LORA":
        raise BatonError(f"The adapter is of the type {options['peft_type']!r:.40}, and only LORA is supported.")
    if used := [name for name in _UNSUPPORTED if options.get(name)]:
        raise BatonError(f"The adapter has {used[0]}, which is not supported.")
    if (start := str(options.get("init_lora_weights")).lower()).startswith(_CHANGE_THE_BASE):
        raise BatonError(
            f"An adapter begun by {start:.40} needs other base weights. Have PEFT convert it to plain LoRA."
        )


def _scale(options: Json, module: str, rank: int) -> float:
    try:
        patterns = (options.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(own, options.get("lora_alpha", 8))) / (math.sqrt(rank) if options.get("use_rslora") else rank)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise BatonError(f"In {CONFIG}, lora_alpha or alpha_pattern is not valid: {error}") from None
