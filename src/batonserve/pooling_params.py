"""The options of a request for embeddings or scores. Those of the HTTP API have the same names."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from batonserve.errors import RequestError

_MOST = 2**31 - 1


class PoolingOptions(BaseModel):
    """What is left out is as the checkpoint declares it."""

    model_config = ConfigDict(strict=True)

    dimensions: int | None = Field(default=None, ge=1, description="Keep so many of an embedding's leading values.")
    use_activation: bool | None = Field(
        default=None, description="Normalise an embedding, or put a score through a sigmoid."
    )
    prompt_name: str | None = Field(default=None, description="Which of the checkpoint's prompts to use.")
    instruction: str | None = Field(default=None, description="A prompt of your own, in place of the checkpoint's.")
    add_special_tokens: bool | None = Field(default=None, description="Default: true, but not after a chat template.")
    disable_chat_template: bool = Field(default=False, description="The texts already have the model's format.")
    chat_template_kwargs: dict[str, Any] = Field(default={}, description="Further variables for the template.")
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, le=_MOST, description="Cut longer inputs to so many tokens. -1 is the context."
    )
    max_tokens_per_query: int | None = Field(default=None, ge=0, le=_MOST, description="Cut a longer query.")
    max_tokens_per_doc: int | None = Field(default=None, ge=0, le=_MOST, description="Cut longer documents.")
    priority: int = Field(default=0, ge=-(2**31), le=_MOST, description="The lowest runs first.")
    cache_salt: str | None = Field(default=None, description="Share cached prefixes only with requests that have it.")


class PoolingParams(PoolingOptions):
    """For `LLM.embed` and `LLM.score`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise RequestError(f"{name}: {problem['msg']}.", name) from None
