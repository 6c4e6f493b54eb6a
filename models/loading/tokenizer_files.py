"""Loads a model's tokenizer. Run as a program with a folder, it prints the tokenizer in tokenizer.json's format."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import tokenizers

from batonserve.children import start_module
from batonserve.errors import BatonError
from batonserve.models.config_json import read_json
from batonserve.models.loading import kimi_tokenizer
from batonserve.models.loading.paddleformers_files import load_ernie_tokenizer
from batonserve.models.loading.source import ModelSource

FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", kimi_tokenizer.FILE)

# Byte-level tokenizers spell a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = {chr(byte): byte for byte in _PRINTABLE}
BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    kind = settings.get("tokenizer_class") or ""
    try:
        if settings.get("converted_from") == "gguf":  # AutoTokenizer may rebuild it as the architecture's usual one
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        if kind.startswith("Ernie") and not (folder / "tokenizer.json").exists():
            return load_ernie_tokenizer(folder)
        if [name for name in FILES if (folder / name).exists()] == [kimi_tokenizer.FILE]:
            return kimi_tokenizer.load_kimi_tokenizer(folder, settings, {byte: text for text, byte in BYTES.items()})
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        if _lost_byte_level(tokenizer, folder / "tokenizer.json"):
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        return tokenizer
    except BatonError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise BatonError(f"Cannot load the tokenizer in {folder}: {error}") from error


def _lost_byte_level(tokenizer: Any, file: Path) -> bool:
    """Whether transformers rebuilt a byte-level tokenizer as a SentencePiece one, which drops every space.

    It goes by `tokenizer_class`, and DeepSeek's models name Llama 2's class for Llama 3's kind of tokenizer.
    """
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core is None or "ByteLevel" in str(core.decoder) or not file.exists():
        return False
    return "ByteLevel" in str(read_json(file).get("decoder"))


def stand_in_core(vocabulary: int) -> tokenizers.Tokenizer:
    """For dummy weights that come without a tokenizer: it reads bytes and writes ids."""
    pieces = {piece: byte for piece, byte in BYTES.items() if byte < vocabulary}
    pieces |= {f"<{token}>": token for token in range(256, vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return core


def differing_token(one: ModelSource, other: ModelSource) -> str | None:
    """A piece that has different ids in the two, as far as both have a tokenizer.json to tell by."""
    files = [folder / "tokenizer.json" for folder in (one.tokenizer_folder, other.tokenizer_folder) if folder]
    if sum(file.exists() for file in files) < 2:
        return None
    try:
        ours, theirs = (tokenizers.Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=False) for file in files)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise BatonError(f"Cannot compare {files[0]} with {files[1]}: {error}") from error
    return min((piece for piece, token in ours.items() if theirs.get(piece, token) != token), default=None)


def tokenizer_json(source: ModelSource) -> str:
    """Other formats are converted in another process, which keeps transformers and its framework out of a worker."""
    folder = source.tokenizer_folder
    if not (folder and has_tokenizer(folder)):
        return str(stand_in_core(source.config.vocabulary).to_str())
    if (folder / "tokenizer.json").exists():
        return (folder / "tokenizer.json").read_text("utf-8-sig")
    converter = start_module(__name__, str(folder), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, complaint = (output.decode(errors="replace") for output in converter.communicate())
    if converter.returncode:
        raise ValueError(complaint.strip().rpartition("\n")[2])
    return printed.rpartition("\0")[2]


if __name__ == "__main__":
    # The separator cuts off whatever the libraries print.
    sys.stdout.buffer.write(b"\0" + load_tokenizer(Path(sys.argv[1])).backend_tokenizer.to_str().encode())
