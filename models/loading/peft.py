"""Reads a LoRA adapter as PEFT saves it."""

import math
import os
import re
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.messages import Adapter
from batonserve.models.adapters import Factors, adaptable_shapes
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json, read_json
from batonserve.models.loading.checkpoint import open_safetensors
from batonserve.models.loading.digest import digest
from batonserve.models.loading.layouts import standard_name
from batonserve.models.loading.source import download

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = "use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config"
_CHANGE_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
_GREATEST = 65504
"""What float16 holds."""


def identify(source: str, config: ModelConfig, most_rank: int) -> Adapter:
    """`source` is a folder or a name on the hub. A name is pinned to its commit, which no later push changes."""
    folder = _find(source := os.path.expanduser(source))
    source = str(folder.resolve()) if folder == Path(source) else f"{source.split('@')[0]}@{folder.name}"
    return Adapter(source, read_adapter(str(folder), config, most_rank)[1])


def read_adapter(source: str, config: ModelConfig, most_rank: int) -> tuple[Factors, str]:
    """Its factors, and a digest of them that depends on neither the folder nor the order of the file."""
    folder = _find(source)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise BatonError(f"{folder} has no {missing[0]}.")
    options, pairs = read_json(folder / CONFIG), dict[str, dict[str, np.ndarray]]()
    _check(options)
    shapes = adaptable_shapes(config)
    for name, array in open_safetensors(folder / WEIGHTS).items():
        if not (found := _FACTOR.fullmatch(name)) or standard_name(found[1], config) not in shapes:
            raise BatonError(
                f"The adapter has {name!r:.200}. It may change only this model's attention and dense MLPs."
            )
        pairs.setdefault(found[1], {})[found[2]] = np.array(convert(array, "float32"))
    if not pairs:
        raise BatonError(f"{folder / WEIGHTS} has no tensors.")
    factors: Factors = {}
    for module, pair in pairs.items():
        outputs, inputs = shapes[name := standard_name(module, config)]
        found_shapes = [pair[letter].shape for letter in sorted(pair)]
        rank = max([*found_shapes[0][:1], 1])
        if found_shapes != [(rank, inputs), (outputs, rank)]:
            raise BatonError(
                f"The adapter's {module} has factors of {found_shapes}, and is {outputs} by {inputs} here."
            )
        if rank > most_rank:
            raise BatonError(f"The adapter has rank {rank}, and --max-lora-rank is {most_rank}.")
        factors[name] = pair["A"], pair["B"] * np.float32(_scale(options, module, rank))
        if not all(np.abs(factor).max() <= _GREATEST for factor in factors[name]):
            raise BatonError(f"The adapter's {module} has a value that is not a number, or is beyond {_GREATEST}.")
    arrays = {f"{name}.{index}": factor for name, pair in factors.items() for index, factor in enumerate(pair)}
    return factors, digest(arrays)[:32]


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
