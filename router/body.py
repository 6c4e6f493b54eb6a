"""JSON from a client: its limits, and the base of the models that check it."""

from typing import Any, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from batonserve.errors import RequestError

MAX_NODES = 2**16
Json = dict[str, Any]


class Body(BaseModel):
    """A field that is null counts as left out, and one that we do not know is ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )

    @classmethod
    def check(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            path = [str(part) for part in problem["loc"] if str(part).isdigit() or str(part) in _field_names()]
            raise RequestError(f"{'.'.join(path) or 'The body'}: {problem['msg']}.", next(iter(path), None)) from None


def _field_names(model: type[Body] = Body) -> set[str]:
    """An error's location also has the names of unions' members, which mean nothing to a client."""
    own = {field.alias or name for name, field in model.model_fields.items()}
    return own.union(*map(_field_names, model.__subclasses__()))


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    """Refuses nesting deeper than 200, NaN, and text that is not Unicode."""
    try:
        if len(text) > MAX_NODES and _count_nodes(text.encode() if isinstance(text, str) else text) > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} objects, arrays and keys")
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{field or 'The body'} is not JSON that Baton takes: {error}.", field) from None


def _count_nodes(text: bytes) -> int:
    """Building millions of them would hold the GIL, and so every stream, for a second. Counting them does not."""
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    bare = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    return sum(int(np.count_nonzero(bare == mark)) for mark in b"{[:")
