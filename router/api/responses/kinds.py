"""Unions of objects that a field `type` tells apart."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from batonserve.router.text.request_body import Body, Json


def by_type(
    kinds: Mapping[str, type[Body]],
    cure: str = "",
    default: Callable[[Json], str | None] = lambda _: None,
    words: tuple[str, ...] = (),
) -> BeforeValidator:
    """Pydantic's own discriminator would put a member's tag into an error's path, as if it were a field.

    `default` gives the type of an object that names none. `words` may stand in place of an object.
    """

    def check(fields: Any) -> Any:
        if fields in words:
            return fields
        if not isinstance(fields, dict):
            raise refusal(f"Input should be {' or '.join([*map(repr, words), 'an object'])}")
        kind = fields.get("type") or default(fields)
        if not (isinstance(kind, str) and kind in kinds):
            problem = "It has no type" if kind is None else f"The type {kind!r:.60} is not supported"
            raise refusal(f"{problem}. Baton takes {', '.join(kinds)}{cure and f'. {cure}'}")
        return kinds[kind].model_validate(fields | {"type": kind})

    return BeforeValidator(check)


def refusal(message: str) -> PydanticCustomError:
    """For a validator to raise. The message may quote the client, so it is not itself the template."""
    return PydanticCustomError("unsupported", "{message}", {"message": message})
