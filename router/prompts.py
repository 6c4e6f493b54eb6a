"""Makes a prompt's tokens from its text, or from a chat."""

import re

from batonserve.errors import RequestError
from batonserve.messages import Image
from batonserve.router.conversation import Conversation
from batonserve.router.formats import ToolFormat, spell_out_tools
from batonserve.router.images import Images
from batonserve.router.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64
"""Text longer than this many characters for each token of the context is refused without being tokenised."""


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, images: Images, tool_format: ToolFormat, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._tool_format = tool_format
        self._max_length = max_length

    def chat(self, chat: Conversation) -> tuple[list[int], tuple[Image, ...]]:
        def encode(text: str) -> list[int]:
            return self.text(text, "messages", chat.add_special_tokens)

        files = self._images.files(chat)
        if chat.prompt_token_ids:
            return chat.prompt_token_ids, ()
        if not chat.messages:
            raise RequestError("messages: Field required.", "messages")
        messages = [message.for_template(self._images.mark) for message in chat.messages]
        tools = [tool.for_template() for tool in chat.tools]
        if chat.disable_chat_template:
            return self._images.place("".join(message["content"] for message in messages), files, encode)
        if not re.search(r"\btools\b", self._tokenizer.template):
            messages, tools = spell_out_tools(messages, tools, self._tool_format), []
        text = self._tokenizer.render(
            list(map(self._images.for_template, messages)), tools or None, chat.template_variables()
        )
        return self._images.place(text, files, encode)

    def text(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_length:
            raise self.too_long(f"{len(text)} characters", field)
        return self._tokenizer.encode(text, add_special_tokens)

    def too_long(self, size: str, field: str) -> RequestError:
        message = f"The prompt has {size}, and must leave room for an answer in a context of {self._max_length} tokens."
        return RequestError(message, field, code="context_length_exceeded")
