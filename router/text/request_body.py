"""JSON from a client: its limits, and the base of the models that check it."""

from typing import Any, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from batonserve.errors import RequestError

MAX_NODES = 2**16
"""Objects, arrays and keys."""
MAX_VALUES = 2**17
"""Of any kind but token ids. A library holds the GIL while it builds or writes them, and so holds up every stream."""
MAX_TOKEN_IDS = 2**20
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


def parse_json(text: str | bytes, field: str | None = None, token_fields: tuple[str, ...] = ()) -> Any:
    """Refuses nesting deeper than 200, NaN, and text that is not Unicode. `token_fields` may have lists of ids."""
    try:
        if len(text) <= MAX_NODES:
            return pydantic_core.from_json(text, allow_inf_nan=False)
        nodes, strings, values = _count(text.encode() if isinstance(text, str) else text)
        if nodes > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} objects, arrays and keys")
        too_many = ValueError(f"it has more than {MAX_VALUES} values, besides up to {MAX_TOKEN_IDS} token ids")
        if strings > MAX_VALUES + MAX_NODES or values > MAX_VALUES + MAX_TOKEN_IDS * bool(token_fields):
            raise too_many
        document = pydantic_core.from_json(text, allow_inf_nan=False)
        lists = map(document.get, token_fields) if isinstance(document, dict) else ()
        if values - sum(map(_count_ids, lists)) > MAX_VALUES:
            raise too_many
        return document
    except ValueError as error:
        raise RequestError(f"{field or 'The body'} is not JSON that Baton takes: {error}.", field) from None


def _count(text: bytes) -> tuple[int, int, int]:
    """Nodes, strings and values, without building them."""
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    bare = codes[~np.logical_xor.accumulate(codes == ord('"'))]  # of a string, only the closing quote is left

    def count(marks: bytes) -> int:
        return sum(int(np.count_nonzero(bare == mark)) for mark in marks)

    return count(b"{[:"), count(b'"'), 1 + count(b",")


def _count_ids(given: Any) -> int:
    """In a list of them, or a list of such lists."""
    if not (given and isinstance(given, list)):
        return 0
    return sum(len(ids) for ids in given if isinstance(ids, list)) if isinstance(given[0], list) else len(given)
