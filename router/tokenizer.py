"""Text to tokens: a model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from batonserve.errors import BatonError, RequestError
from batonserve.models.config import read_json
from batonserve.models.paddleformers_files import load_ernie_tokenizer

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level tokenizers spell a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, folder: Path | None, vocabulary: int, dummy: bool) -> None:
        """Dummy weights that come without a tokenizer get one that reads bytes and writes ids."""
        if folder and any((folder / name).exists() for name in _FILES):
            try:
                self._wrapper = _load(folder)
                self.core: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
            except BatonError:
                raise
            except Exception as error:  # the tokenizers library raises nothing narrower
                raise BatonError(f"Cannot load the tokenizer in {folder}: {error}") from error
        elif dummy:
            self._wrapper = stand_in(vocabulary)
            self.core = self._wrapper.backend_tokenizer
        else:
            raise BatonError(f"{folder} has no tokenizer: none of {', '.join(_FILES)}.")
        self.core.no_truncation()
        self.core.no_padding()
        self.eos_token: int | None = self._wrapper.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Releases the GIL, so that a long prompt on a thread holds up no stream."""
        ids: list[int] = self.core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self._wrapper.chat_template:
            raise RequestError("This model has no chat template. Send it a plain prompt.", "messages")
        try:
            return str(self._wrapper.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from None

    def spell(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        text, piece = self.core.decode([token], skip_special_tokens=False), self.core.id_to_token(token) or ""
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return str(piece.replace("\u2581", " ") if piece.startswith("\u2581") else text).encode()


def _load(folder: Path) -> Any:
    settings = folder / "tokenizer_config.json"
    kind = read_json(settings).get("tokenizer_class") or "" if settings.exists() else ""
    if kind.startswith("Ernie") and not (folder / "tokenizer.json").exists():
        return load_ernie_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def stand_in(vocabulary: int) -> PreTrainedTokenizerFast:
    pieces = {piece: byte for piece, byte in _BYTES.items() if byte < vocabulary}
    pieces |= {f"<{token}>": token for token in range(256, vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_PLAIN_TEMPLATE)
