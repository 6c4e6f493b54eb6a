"""Opens a folder's weights as numpy arrays: safetensors or GGUF files, which are mapped into memory, or Paddle's own.

The safetensors header is read here because the safetensors library needs a tensor framework for bfloat16.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import NUMPY_TYPES, DType
from batonserve.models.config import read_json
from batonserve.models.gguf.folder import INDEX, open_gguf
from batonserve.models.pdparams import read_pdparams

_NAMES: dict[str, DType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "I32": "int32", "I8": "int8"}
_TYPES = {name: NUMPY_TYPES[dtype] for name, dtype in _NAMES.items()} | dict.fromkeys(("F8_E4M3", "U8"), np.dtype("u1"))


def open_checkpoint(folder: Path) -> dict[str, np.ndarray]:
    if (folder / INDEX).exists():
        return open_gguf(folder)
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    else:
        files = sorted(folder.glob("*.safetensors"))
    if not files and (files := sorted(folder.glob("model_state*.pdparams"))):
        return {name: array for file in files for name, array in read_pdparams(file).items()}
    if not files:
        raise BatonError(f"{folder} has no .safetensors files. Use --load-format dummy to run without weights.")
    return {name: array for file in files for name, array in open_safetensors(file).items()}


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


def digest(arrays: dict[str, np.ndarray]) -> str:
    """A hash of every byte, however the tensors are spread over files."""
    names = sorted(arrays)
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda name: hashlib.sha256(np.ascontiguousarray(arrays[name]).data).hexdigest(), names)
        return hashlib.sha256(json.dumps(list(zip(names, parts, strict=True))).encode()).hexdigest()


def open_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        memory = np.asarray(np.memmap(path, np.uint8, "c"))
        start = 8 + int(memory[:8].view("<u8")[0])
        if start > len(memory):
            raise ValueError("its header is longer than the file")
        arrays = {}
        for name, entry in json.loads(memory[8:start].tobytes()).items():
            if name != "__metadata__" and entry["dtype"] in _TYPES:
                first, stop = entry["data_offsets"]
                arrays[name] = memory[start + first : start + stop].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        raise BatonError(f"{path} is not a whole safetensors file: {error}") from None
    return arrays
