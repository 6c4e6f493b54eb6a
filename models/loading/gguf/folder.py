"""Describes a GGUF model in a cached folder that reads as a checkpoint: config, tokenizer, and an index of tensors.

The weights stay in the model's own files. A folder is named after their paths, sizes and times, and is never changed.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import NUMPY_TYPES, convert
from batonserve.models.config_json import read_json
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.loading.gguf.architectures import FAMILIES, ROPE_FACTORS, family_of, make_config, our_name
from batonserve.models.loading.gguf.header import Entry, read_header
from batonserve.models.loading.gguf.vocabulary import Vocabulary
from batonserve.models.loading.mapped import map_file

VERSION = 1
"""Raise it with any change to what a folder holds for the same files."""
INDEX, _UNPAIRED = "model.gguf.index.json", "unpaired.bin"
_FLOATS = {"F32": NUMPY_TYPES["float32"], "F16": NUMPY_TYPES["float16"], "BF16": NUMPY_TYPES["bfloat16"]}


def describe(files: list[Path]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton", "gguf").absolute()
    try:
        stamps = [_stamp(file) for file in files]
        versions = VERSION, stamps, [file.stat().st_ctime_ns for file in files]  # a copy may keep size and mtime
    except OSError as error:
        raise BatonError(f"Cannot read {files[0]}: {error}") from None
    folder = cache / _hash([path for path, *_ in stamps]) / _hash(versions)
    _make_once(folder, lambda scratch: _write(scratch, files, stamps))
    return folder


def open_gguf(folder: Path) -> dict[str, np.ndarray]:
    """Under transformers' names. A quantised matrix is rows of bytes, and has its type in the place of "weight"."""
    index, config = read_json(folder / INDEX), read_json(folder / "config.json")
    family, shards = FAMILIES[index["architecture"]], [_map(stamp) for stamp in index["files"]]
    arrays = {name: _view(shards, Entry(*entry)) for name, entry in index["tensors"].items()}
    if family.paired:
        paired = {name: array for name, array in arrays.items() if ".q_proj." in name or ".k_proj." in name}
        arrays |= _unpaired(paired, config["head_dim"], folder / _UNPAIRED)
    ours: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if family.gains_plus_one and name.endswith("norm.weight"):
            array = convert(array, "float32") - 1
        if name.endswith("shared_expert_gate.weight"):
            array = array.reshape(1, -1)
        if array.dtype == np.uint8:
            name = name.removesuffix("weight") + Entry(*index["tensors"][name]).kind
        ours |= {name.format(expert): matrix for expert, matrix in enumerate(array)} if "{}" in name else {name: array}
    return ours


def _write(folder: Path, files: list[Path], stamps: list[list[Any]]) -> None:
    header = read_header(files)
    try:
        family, tensors = family_of(header), dict(header.tensors)
        factors = None
        if entry := tensors.pop(ROPE_FACTORS, None):
            factors = convert(_view([_map(stamp) for stamp in stamps], entry), "float32")
        config, vocabulary = make_config(header, factors), Vocabulary(header.keys)
        if any(entry.kind not in _FLOATS for entry in tensors.values()):
            config["quantization_config"] = {"quant_method": "gguf"}
        generation = vocabulary.generation()
        parse_config(config, generation)
        index = {"architecture": header.keys["general.architecture"], "files": stamps}
        index["tensors"] = {our_name(name, family): entry for name, entry in tensors.items()}
        documents = {"config.json": config, "generation_config.json": generation, INDEX: index}
        texts = {name: json.dumps(document) for name, document in documents.items()}
        texts["tokenizer_config.json"] = json.dumps(vocabulary.settings())
        texts["tokenizer.json"] = vocabulary.tokenizer().to_str()
    except BatonError as error:
        raise BatonError(f"{files[0]} cannot be served. {error}") from None
    except KeyError as error:
        raise BatonError(f"{files[0]} lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise BatonError(f"{files[0]} has a value of the wrong kind: {error}") from None
    folder.mkdir()
    for name, text in texts.items():
        _store(folder / name, [text.encode()])
    for outdated in folder.parent.glob(f"*/{_UNPAIRED}"):  # those who have it mapped keep it
        outdated.unlink()


def _unpaired(arrays: dict[str, np.ndarray], head_size: int, path: Path) -> dict[str, np.ndarray]:
    """Put each head's even rows before its odd ones. They go into a file, whose pages the workers share."""
    if uneven := [name for name, array in arrays.items() if len(array) % head_size]:
        raise BatonError(f"{uneven[0]} is not whole heads of {head_size}.")
    heads = (array.reshape(len(array) // head_size, head_size // 2, 2, -1) for array in arrays.values())
    _make_once(path, lambda scratch: _store(scratch, (rows.swapaxes(1, 2).tobytes() for rows in heads)))
    memory, sizes = map_file(path), np.cumsum([array.nbytes for array in arrays.values()])
    pieces = zip(arrays.items(), np.split(memory, sizes[:-1]), strict=True)
    return {name: piece.view(array.dtype).reshape(array.shape) for (name, array), piece in pieces}


def _make_once(path: Path, make: Callable[[Path], None]) -> None:
    """Of several processes, one makes it while the others wait. It appears only when it is whole."""
    if path.exists():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                shutil.rmtree(scratch := path.parent / "unfinished", ignore_errors=True)  # of a process that was killed
                make(scratch)
                scratch.replace(path)
    except OSError as error:
        raise BatonError(f"Cannot write {path}: {error}. XDG_CACHE_HOME moves this cache.") from None


def _store(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file)


def _map(stamp: list[Any]) -> np.ndarray:
    try:
        if _stamp(Path(stamp[0])) != stamp:
            raise BatonError(f"{stamp[0]} has changed since the model was opened. Start again to serve the new one.")
        return map_file(Path(stamp[0]))
    except OSError as error:
        raise BatonError(f"Cannot read {stamp[0]}: {error}") from None


def _view(shards: list[np.ndarray], entry: Entry) -> np.ndarray:
    memory = shards[entry.shard][entry.start : entry.start + entry.size]
    return memory.view(_FLOATS.get(entry.kind, np.uint8)).reshape(*entry.shape[:-1], -1)


def _stamp(file: Path) -> list[Any]:
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
