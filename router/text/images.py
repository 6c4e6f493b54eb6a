"""A chat's images: their files, their limits, and their places among the prompt's tokens."""

import asyncio
import base64
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from batonserve.errors import BatonError, RequestError
from batonserve.messages import Image
from batonserve.models.vision.interface import Layout, Vision
from batonserve.models.vision.pictures import PictureError, decode
from batonserve.router.text.conversation import ChatMessage, Conversation, ImagePart
from batonserve.router.text.image_downloads import download, refusal
from batonserve.router.text.request_body import Json
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.settings import Settings

MAX_TOTAL_BYTES = 2**25
"""Of one request's files, since its record travels in one message."""
MAX_SENT_BYTES = 2**27
"""Of those files times its answers, each of which has a record."""
_PART_BOUNDARY = "\udfff"
"""A lone surrogate, which no client's text has. Seals are taken from the other end of their range."""


class Images:
    def __init__(self, vision: Vision | None, tokenizer: Tokenizer, settings: Settings) -> None:
        self._vision = vision
        self._settings = settings
        self._control = tokenizer.control
        self.token: str | None = tokenizer.core.id_to_token(vision.token) if vision else None
        """The image token's spelling."""
        if vision and self.token not in self._control.tokens:
            self.token = None
            if settings.max_images and settings.load_format != "dummy":
                raise BatonError(f"{_lacks_token(vision)} To serve text alone, add --language-model-only.")
        self.aliases = vision.aliases if vision and self.token else ()
        self._mark = self._control.seal(self.token) if self.token else None
        self._in_parts = bool(vision) and tokenizer.takes_parts()

    def mark(self, chat: Conversation) -> str | None:
        """Stands for a whole image until the template has been rendered. It is sealed, so no text can spell it.

        None if the chat is written as for a text model.
        """
        is_plain = self._vision and self._vision.plain_text_chats and not chat.images
        return None if is_plain else self._mark

    async def fetch(self, chat: Conversation) -> None:
        """Download its remote images. A server awaits this before preprocessing, so a slow host holds no thread."""
        parts = self._admit(chat)
        if urls := {number: part.image_url.url for number, part in enumerate(parts) if part.is_missing}:
            files = await download(urls, self._settings.allowed_media_domains or (), self._counter())
            for number, file in files.items():
                parts[number]._fetched = file

    def files(self, chat: Conversation) -> list[bytes]:
        parts, count, files = self._admit(chat), self._counter(), []
        if any(part.is_missing for part in parts):
            with ThreadPoolExecutor(1) as thread:  # the caller's may be running a loop, as a notebook's is
                thread.submit(asyncio.run, self.fetch(chat)).result()
        for number, part in enumerate(parts):
            files.append(_read_data_url(number, part.image_url.url) if part._fetched is None else part._fetched)
            count(number, len(files[-1]))
        return files

    def flatten(self, message: ChatMessage, mark: str | None) -> Json:
        """With its parts as one text, which `for_template` cuts apart again.

        Some stay joined. Gemma 3's template reads only a system message's first part, and the text beside a call may
        be moved to the message's reasoning.
        """
        stays_joined = message.role in ("system", "developer") or message.tool_calls or message.function_call
        return message.for_template(mark, _PART_BOUNDARY if self._in_parts and not stays_joined else "")

    def for_template(self, message: Json, mark: str | None) -> Json:
        """Cut a message's text at the marks and boundaries, into the parts that a processor's template expects."""
        only_calls = message.get("tool_calls") and not message["content"]  # a template would take any list for words
        if only_calls or not (mark and self._in_parts):
            return message
        parts: list[Json] = []
        for index, between_images in enumerate(message["content"].split(mark)):
            if index:
                parts.append({"type": "image"})
            parts += [{"type": "text", "text": text} for text in between_images.split(_PART_BOUNDARY) if text]
        return message | {"content": parts or [{"type": "text", "text": ""}]}

    def place(
        self, text: str, files: list[bytes], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Tokenise a rendered chat, with each mark written out as its image's tokens."""
        if not (self._vision and self.token and self._mark):
            return encode(text), ()
        marks = text.count(self._mark)
        if marks != len(files):
            raise RequestError(
                f"The model's chat template shows {marks} images for the chat's {len(files)}.", "messages"
            )
        layouts = [self._layout(number, file) for number, file in enumerate(files)]
        first, *rest = text.split(self._mark)
        pieces = [first]
        for layout, piece in zip(layouts, rest, strict=True):
            pieces += [self._control.seal(layout.text), piece]
        tokens = encode("".join(pieces))
        places = [place for place, token in enumerate(tokens) if token == self._vision.token]
        if len(places) != sum(layout.tokens for layout in layouts):
            raise RequestError(f"The tokenizer does not read {self.token} for images, and only for them.", "messages")
        bidirectional = bool(self._vision.bidirectional_tokens)
        images, done = [], 0
        for file, layout in zip(files, layouts, strict=True):
            start, done = places[done], done + layout.tokens
            stop = places[done - 1] + 1
            images.append(Image(file, hashlib.sha256(file).digest(), start, stop, layout.grid, bidirectional))
        return tokens, tuple(images)

    def _admit(self, chat: Conversation) -> list[ImagePart]:
        """All that can be refused without a look at the files."""
        if not (parts := chat.images):
            return parts
        if not self._vision:
            raise RequestError("This model takes no images.", "messages")
        if len(parts) > (most := self._settings.max_images):
            raise RequestError(f"The chat has {len(parts)} images, and --max-images is {most}.", "messages")
        if self._vision.obstacle:
            raise RequestError(f"This model serves only text, since {self._vision.obstacle}.", "messages")
        if not self.token:
            raise RequestError(_lacks_token(self._vision), "messages")
        for field in ("prompt_token_ids", "disable_chat_template"):
            if getattr(chat, field):
                raise RequestError(f"{field} cannot be used with images, which the chat template places.", field)
        for field in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(chat, field):
                message = f"{field} is not supported: images are prepared as the model's preprocessor_config.json says."
                raise RequestError(message, field, code="unsupported_parameter")
        for number, part in enumerate(parts):
            if part.image_url.detail == "low":
                raise refusal(number, "has the detail 'low', and the model sees every image in full. Leave detail out")
        return parts

    def _counter(self) -> Callable[[int, int], None]:
        sizes: dict[int, int] = {}

        def count(number: int, size: int) -> None:
            sizes[number] = size
            if size > (most := self._settings.max_image_bytes):
                raise refusal(number, f"is larger than --max-image-bytes, which is {most}")
            if sum(sizes.values()) > MAX_TOTAL_BYTES:
                raise RequestError(f"The images are larger than {MAX_TOTAL_BYTES} bytes in all.", "messages")

        return count

    def _layout(self, number: int, file: bytes) -> Layout:
        """The whole image is decoded, so that no worker meets a file that it cannot read."""
        assert self._vision and self.token, "the chat was admitted"
        try:
            return self._vision.layout(*decode(file, self._settings.max_image_pixels).size, self.token)
        except PictureError as error:
            raise refusal(number, str(error)) from None


def cut_before(images: Sequence[Image], cut: int) -> tuple[int, tuple[Image, ...]]:
    """Drop a prompt's first tokens, and the rest of an image that this splits. Returns how many, and the images."""
    cut = max([cut, *(image.stop for image in images if image.start < cut)])
    kept = (image for image in images if image.start >= cut)
    return cut, tuple(msgspec.structs.replace(image, start=image.start - cut, stop=image.stop - cut) for image in kept)


def _lacks_token(vision: Vision) -> str:
    return f"The tokenizer lacks the model's image token, {vision.token}, as a special token."


def _read_data_url(number: int, url: str) -> bytes:
    """Its media type is ignored, since clients often get it wrong."""
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise refusal(number, "has a data URL without ';base64,' before its data")
    try:
        digits = data.encode("ascii")
        digits = digits.replace(b"%2B", b"+").replace(b"%2F", b"/").replace(b"%3D", b"=").translate(None, b" \r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise refusal(number, "has a data URL that is not valid base64") from None
