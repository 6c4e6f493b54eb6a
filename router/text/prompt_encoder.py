"""Makes a prompt's tokens from its text, or from a chat."""

from collections.abc import Callable

from batonserve.errors import RequestError
from batonserve.messages import Image
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.images import Images
from batonserve.router.text.output_formats import OutputFormats
from batonserve.router.text.template.chat_template import ChatTemplate
from batonserve.router.text.template.history import History
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_formats.hermes import HERMES

MAX_CHARACTERS_PER_TOKEN = 64
"""Text longer than this many characters for each token of the context is refused without being tokenised."""
MAX_TOKENS = 2**20
"""Of a text that is to be truncated or only tokenised, or twice the context if that is more.

Listing a text's tokens holds the GIL, and finding them takes hundreds of bytes for each."""
_COUNTED_CHARACTERS = 2**16


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, images: Images, formats: OutputFormats, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._formats = formats
        self._max_length = max_length
        self.template = ChatTemplate(tokenizer, images.token, images.aliases)

    def chat(self, chat: Conversation) -> tuple[list[int], tuple[Image, ...]]:
        self._tokenizer.require("messages")
        files = self._images.files(chat)
        variables = chat.template_variables()
        if variables.get("documents") and (chat.prompt_token_ids or chat.disable_chat_template):
            raise RequestError("documents need the chat template, which this request does without.", "documents")
        if chat.prompt_token_ids:
            return chat.prompt_token_ids, ()
        if not chat.messages:
            raise RequestError("messages: Field required.", "messages")
        chat.check_unicode()
        chat.check_arguments()
        mark = self._images.mark(chat)
        if chat.disable_chat_template:  # The client has applied the template, so this is a raw prompt.
            text = "".join(message.for_template(mark)["content"] for message in chat.messages)
            return self.text(text, "messages", chat.add_special_tokens), ()
        messages = [self.template.prepare(self._images.flatten(message, mark)) for message in chat.messages]
        messages, tools = self._history(chat).adapt(messages, [tool.for_template() for tool in chat.tools])
        if "enable_thinking" in variables and "enable_thinking" not in self._tokenizer.template:
            variables = {"thinking": variables["enable_thinking"]} | variables  # as DeepSeek, Kimi and Granite call it
        messages = [self._images.for_template(message, mark) for message in messages]
        text = self.template.render(messages, tools, variables, chat.date)
        self._check_characters(text, "messages")
        return self._images.place(text, files, lambda whole: self.rendered(whole, "messages", chat.add_special_tokens))

    def text(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        """A raw prompt, which may spell control tokens."""
        self._tokenizer.require(field)
        self._check_characters(text, field)
        return self._encode(self._tokenizer.encode, text, field, add_special_tokens)

    def too_long(self, size: str, field: str) -> RequestError:
        message = f"The prompt has {size}, and must leave room for an answer in a context of {self._max_length} tokens."
        return RequestError(message, field, code="context_length_exceeded")

    def rendered(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        """A chat that forges no token goes through the model's own tokenizer, and so has transformers' tokens."""
        control = self._tokenizer.control
        if control.is_forged(text):
            return self._encode(control.strict.encode, control.for_strict(text), field, add_special_tokens)
        return self._encode(self._tokenizer.encode, control.unseal(text), field, add_special_tokens)

    def _history(self, chat: Conversation) -> History:
        formats = self._formats
        rules = formats.rules if chat.tools else formats.rules_without_tools
        has_calls = any(message.tool_calls or message.function_call for message in chat.messages)
        writes_calls = (has_calls and rules.calls == "ignored") or (chat.tools and not rules.shows_tools)
        # Where the template writes them all, the format gives only their ids.
        form = formats.known_tools("messages") if writes_calls else formats.tools or HERMES
        return History(rules, form, self._tokenizer.control.seal, self._images.mark(chat))

    def _check_characters(self, text: str, field: str) -> None:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_length:
            raise self.too_long(f"{len(text)} characters", field)

    def _encode(self, encode: Callable[[str, bool], list[int]], text: str, field: str, special: bool) -> list[int]:
        """A vast text is first counted in pieces, which is near enough to refuse it by."""
        most = max(MAX_TOKENS, 2 * self._max_length)
        pieces = [text[start : start + _COUNTED_CHARACTERS] for start in range(0, len(text), _COUNTED_CHARACTERS)]
        sizes = [len(piece.encode(errors="replace")) for piece in pieces]
        uncounted = sum(sizes)  # in bytes, each of which makes at most one token
        count = 0
        for piece, size in zip(pieces, sizes, strict=True):
            if count + uncounted <= most:
                break
            count += len(encode(piece, False))
            uncounted -= size
            if count > most:
                raise self.too_long(f"more than {most} tokens", field)
        return encode(text, special)
