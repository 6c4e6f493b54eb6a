"""The bodies of OpenAI's request for embeddings, and of Cohere's and Jina's for reranking, with vLLM's fields."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SkipValidation

from batonserve.errors import RequestError
from batonserve.pooling_params import PoolingOptions
from batonserve.router.api.unsupported_fields import Neutral, refuse_unsupported
from batonserve.router.text.request_body import Body, parse_json

MAX_INPUTS = 2048
"""Texts or documents in one request, as OpenAI has it."""
MAX_CHARACTERS = 2**25
"""A query and a prompt count once for each input, since they are tokenised with each."""
_OLDER_NAMES = ("normalize", "activation", "softmax")
"""Of vLLM's, for `use_activation`."""
_INPUT_TYPES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}
_UNSUPPORTED: Neutral = {
    "truncation_side": ("right",),
    "truncate": ("NONE", False),
    "chat_template": (),
    "task": (),
}


class PoolingRequest(PoolingOptions, Body):
    unsupported: ClassVar[Neutral]
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = parse_json(body, token_fields=("input",))
        if not isinstance(fields, dict):
            raise RequestError("The body must be a JSON object.")
        refuse_unsupported(fields, cls.unsupported)
        for name in _OLDER_NAMES:
            if fields.get("use_activation") is None:
                fields["use_activation"] = fields.get(name)
        return cls.check(fields)

    def check_size(self, inputs: list[Any], shared: str, field: str) -> None:
        """The `shared` text goes with every input."""
        if not 0 < len(inputs) <= MAX_INPUTS:
            raise RequestError(f"{field} must have from 1 to {MAX_INPUTS} items, not {len(inputs)}.", field)
        with_each = len(shared) + len(self.instruction or "") + len(str(self.chat_template_kwargs))
        characters = with_each * len(inputs) + sum(len(each) for each in inputs if isinstance(each, str))
        if characters > MAX_CHARACTERS:
            message = (
                f"The inputs have {characters} characters, with the query and the instruction counted once for each, "
                f"and the most is {MAX_CHARACTERS}. Send fewer in one request."
            )
            raise RequestError(message, field, code="reply_too_large")


class EmbeddingRequest(PoolingRequest):
    unsupported = _UNSUPPORTED | {
        "messages": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "output_dimension": (),
        "output_dtype": ("float",),
        "late_chunking": (False,),
    }
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    input_type: str | None = Field(default=None, description="'query' or 'document', as another name for prompt_name.")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        request = super().parse(body)
        if request.input_type is None:
            return request
        if request.prompt_name is not None:
            raise RequestError("Give only one of input_type and prompt_name.", "input_type")
        return request.model_copy(update={"prompt_name": _INPUT_TYPES.get(request.input_type, request.input_type)})

    def inputs(self) -> list[Any]:
        """Each is text, or should be token ids."""
        given = self.input
        several = isinstance(given, list) and (not given or isinstance(given[0], str | list))
        inputs: list[Any] = list(given) if several else [given]
        self.check_size(inputs, "", "input")
        return inputs


class RerankRequest(PoolingRequest):
    unsupported = _UNSUPPORTED | {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,), "raw_scores": (False,)}
    query: str
    documents: SkipValidation[str | list[str | dict[str, str]]]
    top_n: int = Field(default=0, ge=0, description="Give only so many of the best. 0 gives all.")
    return_documents: bool = True

    def texts(self) -> list[str]:
        given = self.documents if isinstance(self.documents, list) else [self.documents]
        texts = [each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in given]
        self.check_size(texts, self.query, "documents")
        strings = [text for text in texts if isinstance(text, str)]
        if len(strings) < len(texts):
            raise RequestError('Each of documents must be a string, or {"text": STRING}.', "documents")
        return strings
