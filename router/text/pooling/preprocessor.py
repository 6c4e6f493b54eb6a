"""Makes the records of a request for embeddings or scores, or refuses it."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from batonserve.errors import BatonError, RequestError
from batonserve.messages import PoolingTask, Record
from batonserve.models.pooling import Embedder, Mode, Pooling, Reranker
from batonserve.pooling_params import PoolingOptions
from batonserve.router.text.pooling.prompts import (
    Options,
    PlainFormat,
    TemplateFormat,
    Texts,
    chat_renderer,
    qwen3_renderer,
    renders_pairs,
)
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.prompt_encoder import MAX_CHARACTERS_PER_TOKEN
from batonserve.sampling_params import SamplingParams

_ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""Every embedding model takes these two names. Each stands for the first of its names that the checkpoint has."""
_log = logging.getLogger(__name__)


def no_pooling_error() -> RequestError:
    return RequestError(
        "This model generates text, and declares no pooling. Serve an embedding model or a reranker, "
        "or this one with --runner pooling.",
        "model",
        code="unsupported_task",
    )


class PoolingPreprocessor:
    def __init__(self, preprocessor: Preprocessor, pooling: Pooling) -> None:
        self.pooling = pooling
        self._preprocessor = preprocessor
        self._max_length = preprocessor.max_length
        self._width = preprocessor.engine_config.source.config.hidden * len(pooling.modes)
        self._plain = PlainFormat(preprocessor.tokenizer, preprocessor.encoder)
        self._template = _choose_template(preprocessor, pooling)

    def embeddings(self, inputs: Sequence[Any], options: PoolingOptions, field: str) -> Iterator[Record]:
        """Each input is text, or token ids, which are taken as they are."""
        if isinstance(self.pooling, Reranker):
            message = "This model is a reranker, and gives no embeddings. Use /v1/rerank."
            raise RequestError(message, "model", code="unsupported_task")
        _refuse_options(options, ("max_tokens_per_query", "max_tokens_per_doc"), "is for reranking")
        self._check(options, contents=1)
        prompt = self._prompt(options)
        for given in inputs:
            if isinstance(given, str):
                yield self._of_texts(Texts(prompt, (given,)), options, field)
            else:
                yield self._of_ids(given, options, field)

    def pairs(self, queries: Sequence[str], documents: Sequence[str], options: PoolingOptions) -> Iterator[Record]:
        """There is one query, or one for each document.

        A reranker gets a record for each document. An embedding model gets the queries', and then the documents'.
        """
        self._check(options, contents=2 if isinstance(self.pooling, Reranker) else 1)
        queries = [self._cut(query, options.max_tokens_per_query, "query") for query in queries]
        cut_documents = (self._cut(document, options.max_tokens_per_doc, "documents") for document in documents)
        if isinstance(self.pooling, Reranker):
            prompt = self._prompt(options)
            for index, document in enumerate(cut_documents):
                yield self._of_texts(Texts(prompt, (queries[index % len(queries)], document)), options, "documents")
            return
        query_prompt = self._prompt(options, "query")
        document_prompt = self._default_prompt(options, "document")
        for query in queries:
            yield self._of_texts(Texts(query_prompt, (query,)), options, "query")
        for document in cut_documents:
            yield self._of_texts(Texts(document_prompt, (document,)), options, "documents")

    def _check(self, options: PoolingOptions, contents: int) -> None:
        if isinstance(self.pooling, Reranker):
            _refuse_options(options, ("dimensions",), "is for embedding models")
        if (options.dimensions or 0) > self._width:
            raise RequestError(f"dimensions is {options.dimensions}, and the model has {self._width}.", "dimensions")
        if options.truncate_prompt_tokens == 0 or (options.truncate_prompt_tokens or 0) > self._max_length:
            message = f"truncate_prompt_tokens must be -1, or from 1 to the context of {self._max_length}."
            raise RequestError(message, "truncate_prompt_tokens")
        if options.instruction is not None and options.prompt_name is not None:
            raise RequestError("Give only one of instruction and prompt_name.", "prompt_name")
        _check_unicode(options.instruction or "", "instruction")
        variables = json.dumps(options.chat_template_kwargs, ensure_ascii=False, default=str)
        _check_unicode(variables, "chat_template_kwargs")
        template = self._template_for(options)
        if options.instruction and template and not template.reads_prompt(contents, options.chat_template_kwargs):
            raise RequestError("The model's template has no place for this instruction.", "instruction")

    def _prompt(self, options: PoolingOptions, default_name: str | None = None) -> str:
        if options.instruction is not None:
            return options.instruction
        if options.prompt_name is not None:
            return self._named_prompt(options.prompt_name)
        return self._default_prompt(options, default_name or self.pooling.prompts.default)

    def _default_prompt(self, options: PoolingOptions, name: str | None) -> str:
        """A client that has applied the template has put the prompt into it."""
        is_formatted = self._template and options.disable_chat_template
        return "" if name is None or is_formatted else self._named_prompt(name)

    def _named_prompt(self, name: str) -> str:
        prompts = self.pooling.prompts
        if name in _ROLE_PROMPTS and isinstance(self.pooling, Embedder):
            return next((prompts.named[each] for each in _ROLE_PROMPTS[name] if each in prompts.named), "")
        if name not in prompts.named:
            known = ", ".join(prompts.named) or "none"
            raise RequestError(f"The model has no prompt named {name!r:.40}. It has: {known}.", "prompt_name")
        return prompts.named[name]

    def _template_for(self, options: PoolingOptions) -> TemplateFormat | None:
        return None if options.disable_chat_template else self._template

    def _of_texts(self, texts: Texts, options: PoolingOptions, field: str) -> Record:
        most_tokens = self._most_tokens(options)
        for text in texts.contents:
            _check_unicode(text, field)
        if most_tokens:  # what is far beyond the cut is not worth tokenising
            contents = tuple(text[: MAX_CHARACTERS_PER_TOKEN * most_tokens] for text in texts.contents)
            texts = Texts(texts.prompt, contents)
        characters = sum(map(len, texts.contents))
        if not most_tokens and characters > MAX_CHARACTERS_PER_TOKEN * self._max_length:
            raise self._too_long(f"{characters} characters", field)

        encoding = Options(field, options.add_special_tokens, options.chat_template_kwargs, most_tokens)
        template = self._template_for(options)
        tokens = (template or self._plain).encode(texts, encoding)
        skips_prompt = isinstance(self.pooling, Embedder) and not (self.pooling.include_prompt or template)
        skipped = self._plain.prompt_length(texts.prompt, encoding) if skips_prompt else 0
        return self._record(tokens, skipped, options, field)

    def _of_ids(self, tokens: Any, options: PoolingOptions, field: str) -> Record:
        if not hasattr(tokens, "__len__") or isinstance(tokens, Mapping | Set | bytes | bytearray):
            raise RequestError(f"{field} must be a string, token ids, or a list of either.", field)
        _refuse_options(options, ("prompt_name", "instruction", "chat_template_kwargs"), "is for text, not token ids")
        return self._record(tokens[: self._most_tokens(options)], 0, options, field)

    def _record(self, tokens: Any, skipped: int, options: PoolingOptions, field: str) -> Record:
        if len(tokens) > self._max_length:
            raise self._too_long(f"{len(tokens)} tokens", field)
        tokens = self._preprocessor.check_ids(tokens, field)
        while isinstance(self.pooling, Reranker) and len(tokens) > 1 and tokens[-1] == self.pooling.pad_token:
            tokens.pop()
        if len(tokens) <= skipped:
            raise RequestError("An input is empty.", field)
        first = len(tokens) - 1 if set(self.pooling.modes) == {Mode.LAST} else skipped
        params = SamplingParams(priority=options.priority, cache_salt=options.cache_salt)
        return Record(tokens, len(tokens), params, pooling=PoolingTask(first))

    def _most_tokens(self, options: PoolingOptions) -> int | None:
        return self._max_length if options.truncate_prompt_tokens == -1 else options.truncate_prompt_tokens

    def _cut(self, text: str, most_tokens: int | None, field: str) -> str:
        """The start of a text, up to the end of so many tokens."""
        if not most_tokens:
            return text
        _check_unicode(text, field)
        most_tokens = min(most_tokens, self._max_length + 1)
        text = text[: MAX_CHARACTERS_PER_TOKEN * most_tokens]
        (encoding,) = self._preprocessor.tokenizer.core.encode_batch([text], add_special_tokens=False)
        if len(encoding) <= most_tokens:
            return text
        first_dropped = encoding.token_to_chars(most_tokens)
        last_kept = encoding.token_to_chars(most_tokens - 1)
        assert first_dropped and last_kept, "only a special token has no place in the text"
        return text[: min(last_kept[1], first_dropped[0])]  # the two overlap where they share a character

    def _too_long(self, size: str, field: str) -> RequestError:
        message = (
            f"An input has {size}, and the context is {self._max_length} tokens. "
            "Send less, or set truncate_prompt_tokens to -1."
        )
        return RequestError(message, field, code="context_length_exceeded")


def _choose_template(preprocessor: Preprocessor, pooling: Pooling) -> TemplateFormat | None:
    encoder = preprocessor.encoder
    render = chat_renderer(encoder, pooling.prompts)
    if isinstance(pooling, Embedder):
        if pooling.prompts.chat and not preprocessor.tokenizer.template:
            raise BatonError("The model's texts go through a chat template, and it has none. Give --chat-template.")
        return TemplateFormat(render, encoder) if pooling.prompts.chat else None
    is_chosen = bool(preprocessor.engine_config.settings.chat_template)
    if (is_chosen or pooling.prompts.chat) and renders_pairs(render):
        return TemplateFormat(render, encoder)
    if is_chosen:
        raise BatonError("A reranker's --chat-template must write the messages of the roles 'query' and 'document'.")
    if pooling.qwen3_prompt:
        return TemplateFormat(qwen3_renderer(preprocessor.tokenizer), encoder)
    _log.warning(
        "The reranker has no template for a query and a document, so they are joined as they are. "
        "If it was trained with a prompt, give --chat-template."
    )
    return None


def _refuse_options(options: PoolingOptions, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name):
            raise RequestError(f"{name} {reason}. Leave it out.", name)


def _check_unicode(text: str, field: str) -> None:
    """A lone surrogate could pass for the seal of a control token."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{field} is not valid Unicode.", field) from None
