"""Opens a folder's weights as numpy arrays: safetensors or GGUF files, which are mapped into memory, or Paddle's own.

The safetensors header is read here because the safetensors library needs a tensor framework for bfloat16.
"""

import glob
import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import NUMPY_TYPES, DType
from batonserve.models.config_json import read_json
from batonserve.models.loading.gguf.folder import INDEX, open_gguf
from batonserve.models.loading.mapped import map_file, release
from batonserve.models.loading.pdparams import read_pdparams

_NAMES: dict[str, DType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "I32": "int32", "I8": "int8"}
_TYPES = {name: NUMPY_TYPES[dtype] for name, dtype in _NAMES.items()} | dict.fromkeys(("F8_E4M3", "U8"), np.dtype("u1"))
_TYPES |= {"F64": np.dtype("f8"), "I64": np.dtype("i8")}
_SINGLE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_BESIDE_THE_MODEL = ("consolidated", "adapter_model")
"""Mistral's copy of the weights under its own names, and a LoRA adapter."""


def open_checkpoint(folder: Path) -> dict[str, np.ndarray]:
    if (folder / INDEX).exists():
        return open_gguf(folder)
    files = _weight_files_in(folder)
    if not files:
        raise BatonError(f"{folder} has no .safetensors files. Use --load-format dummy to run without weights.")
    arrays: dict[str, np.ndarray] = {}
    homes: dict[str, str] = {}
    for file in files:
        read = read_pdparams if file.endswith(".pdparams") else open_safetensors
        for name, array in read(folder / file).items():
            if name in arrays and not _same_bytes(arrays[name], array):
                raise BatonError(
                    f"In {folder}, {homes[name]} and {file} have different values for {name}. "
                    "Keep the files of one checkpoint only."
                )
            arrays[name] = array
            homes[name] = file
    return arrays


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """Of the files in a folder or a repository, those that hold the model. `folder` need only have their indexes."""
    indexes = _outside_subfolders(names, "*.safetensors.index.json")
    shards = {index: _shards(folder / index) for index in indexes}
    if _SINGLE in names and _SINGLE not in shards.get(_SHARD_INDEX, ()):
        return [_SINGLE]  # as in transformers
    # A quantiser may have copied the index of the original, without any of its files.
    live = [index for index in indexes if any(file in names or "/" in file for file in shards[index])]
    if _SHARD_INDEX in live:
        return shards[_SHARD_INDEX]
    indexed = {file for index in live if not index.startswith(_BESIDE_THE_MODEL) for file in shards[index]}
    files = _outside_subfolders(names, "*.safetensors")
    own = [file for file in files if not file.startswith(_BESIDE_THE_MODEL)]
    return sorted(indexed) or own or _outside_subfolders(names, "model_state*.pdparams") or files


def hub_weight_patterns(repository: str, snapshot: Path) -> list[str]:
    """What to download of a model on the hub. `snapshot` is named after the commit, and has its JSON files."""
    import huggingface_hub

    try:
        files = weight_files(huggingface_hub.list_repo_files(repository, revision=snapshot.name), snapshot)
    except Exception:  # noqa: BLE001 - the download then finds the files on disk, or names the cause
        return [glob.escape(file) for file in _weight_files_in(snapshot)] or ["*.safetensors", "model_state*.pdparams"]
    return [glob.escape(file) for file in files]


def _weight_files_in(folder: Path) -> list[str]:
    return weight_files([path.name for path in folder.glob("*")], folder)


def _outside_subfolders(names: Collection[str], pattern: str) -> list[str]:
    """Hidden files are left out too, such as the `._` ones that macOS writes beside each file."""
    return sorted(name for name in names if fnmatch(name, pattern) and "/" not in name and not name.startswith("."))


def _shards(index: Path) -> list[str]:
    homes = read_json(index).get("weight_map", {})
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise BatonError(f"In {index}, weight_map must give the name of each tensor's file.")
    return sorted(set(homes.values()))


def _same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))


def write_safetensors(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """The widest types go first, so that every tensor is aligned."""
    names, header, end = {dtype: name for name, dtype in _TYPES.items()}, {}, 0
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    for name, array in arrays.items():
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            file.write(np.ascontiguousarray(array).data)


def open_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        memory = map_file(path)
        start = 8 + int(memory[:8].view("<u8")[0])
        if start > len(memory):
            raise ValueError("its header is longer than the file")
        arrays = {}
        for name, entry in json.loads(memory[8:start].tobytes()).items():
            if name != "__metadata__" and entry["dtype"] in _TYPES:
                first, stop = entry["data_offsets"]
                arrays[name] = memory[start + first : start + stop].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
        release(memory[:start])
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        raise BatonError(f"{path} is not a whole safetensors file: {error}") from None
    return arrays
