"""Text to tokens and back: a model's tokenizer and chat template."""

import copy
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError, RequestError
from batonserve.models.config_json import read_json
from batonserve.models.loading.tokenizer_files import BYTES, FILES, has_tokenizer, load_tokenizer, stand_in_core
from batonserve.router.text.template.control_tokens import ControlTokens

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_WITHOUT = "For token ids in and out, add --skip-tokenizer-init."
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_OPEN_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
# A template's variables share their names' space with transformers' own arguments, such as the template itself.
_RESERVED = {"messages", "conversations", *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters}


class Tokenizer:
    is_loaded = True

    def __init__(
        self,
        folder: Path | None,
        vocabulary: int,
        dummy: bool,
        template: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """A `template` takes the place of all that the folder has. A chat's own variables override the default ones."""
        self._default_variables = dict(default_variables or {})
        if reserved := sorted(_RESERVED.intersection(self._default_variables)):
            raise BatonError(f"--default-chat-template-kwargs may not set {reserved[0]}.")
        if folder and has_tokenizer(folder):
            self._wrapper = load_tokenizer(folder)
        elif dummy:
            self._wrapper = stand_in(vocabulary)
        else:
            raise BatonError(f"{folder} has no tokenizer: none of {', '.join(FILES)}. {_WITHOUT}")
        if not hasattr(self._wrapper, "backend_tokenizer"):
            raise BatonError(f"The tokenizer in {folder} has no form that the tokenizers library runs.")
        self.core: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        self.core.no_truncation()
        self.core.no_padding()
        self.eos_token: int | None = self._wrapper.eos_token_id
        if template:
            self._wrapper.chat_template = template
        elif folder and (file := folder / "chat_template.json").exists():  # a processor's, which comes first
            self._wrapper.chat_template = read_json(file).get("chat_template") or self._wrapper.chat_template
        self.template = str(self._wrapper.chat_template or "")
        named = self._wrapper.chat_template
        self.templates: list[str] = list(named.values()) if isinstance(named, dict) else [self.template]
        """A model may have several, such as one for chats with tools."""
        self.special_tokens = {
            name: text for name, text in self._wrapper.special_tokens_map.items() if isinstance(text, str)
        }
        """A template's variables `bos_token` and the like."""
        self.control = ControlTokens(self.core, self.template)
        added = self.core.get_added_tokens_decoder().items()
        self.markers = {t.content: i for i, t in added if t.special or re.fullmatch("<.*>", t.content)}
        """The tokens that a grammar must name by id, because it does not take them for text."""
        self.special_ids = frozenset(token for token, added_token in added if added_token.special)
        self.spell = functools.cache(self._spell)

    @classmethod
    def of(cls, engine_config: EngineConfig) -> "Tokenizer":
        source = engine_config.source
        settings = engine_config.settings
        if settings.skip_tokenizer_init:
            return NoTokenizer()
        vocabulary = source.config.vocabulary
        dummy = settings.load_format == "dummy"
        tokenizer = cls(
            source.tokenizer_folder, vocabulary, dummy, settings.chat_template, settings.default_chat_template_kwargs
        )
        size = tokenizer.core.get_vocab_size(with_added_tokens=False)
        if source.other_tokenizer and size > vocabulary:
            raise BatonError(f"--tokenizer has {size} tokens, and the model's vocabulary has only {vocabulary}.")
        return tokenizer

    def require(self, field: str) -> None:
        """Refuses a request's field that has text or needs it, if there is no tokenizer."""
        if not self.is_loaded:
            message = f"{field} needs a tokenizer, and with --skip-tokenizer-init only token ids go in and out."
            raise RequestError(message, field, code="no_tokenizer")

    def copy_of_wrapper(self) -> PreTrainedTokenizerFast:
        """For callers who may set its padding or truncation."""
        self.require("get_tokenizer")
        return copy.deepcopy(self._wrapper)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Releases the GIL, so that a long prompt on a thread holds up no stream."""
        ids: list[int] = self.core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        """Releases the GIL too."""
        return str(self.core.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0])

    def template_for(self, tools: list[dict[str, Any]] | None) -> str:
        """Which of `templates` transformers takes for a chat."""
        if not self.template:
            raise RequestError(
                "This model has no chat template. Send it a plain prompt, or serve it with --chat-template.", "messages"
            )
        try:
            return str(self._wrapper.get_chat_template(tools=tools))
        except ValueError:
            raise RequestError("This model has no default chat template. Send it a plain prompt.", "messages") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
        template: str | None = None,
    ) -> str:
        """As transformers does it. A client's chat goes through `ChatTemplate`, which tells its text from tokens."""
        template = template or self.template_for(tools)
        if reserved := sorted(_RESERVED.intersection(variables) - _OPEN_OPTIONS):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}.", "chat_template_kwargs")
        options: dict[str, Any] = {"add_generation_prompt": not variables.get("continue_final_message")}
        options |= self._default_variables | dict(variables)
        options["chat_template"] = template
        try:
            return str(self._wrapper.apply_chat_template(list(messages), tools=tools, tokenize=False, **options))
        except Exception as error:  # noqa: BLE001 - a template is a program, and fails in any way
            raise RequestError(f"The model's chat template refuses this chat: {error!s:.300}", "messages") from None

    def takes_parts(self) -> bool:
        """Whether the template reads a message's content as a list of parts, and does not just print the list."""
        try:
            text = self.render([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], None, {})
        except RequestError:
            return False
        return "Hello" in text and "'Hello'" not in text

    def _spell(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        text, piece = self.core.decode([token], skip_special_tokens=False), self.core.id_to_token(token) or ""
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(character in BYTES for character in piece):
            return bytes(BYTES[character] for character in piece)
        return str(piece.replace("\u2581", " ") if piece.startswith("\u2581") else text).encode()


class NoTokenizer(Tokenizer):
    """For --skip-tokenizer-init. It reads no file and knows no token, and `require` keeps requests away from it."""

    is_loaded = False

    def __init__(self) -> None:
        super().__init__(None, vocabulary=0, dummy=True)


def stand_in(vocabulary: int) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_object=stand_in_core(vocabulary), chat_template=_PLAIN_TEMPLATE)
