"""Why a schema is refused, and how much work one request's schemas may take."""

from batonserve.errors import RequestError

MAX_STEPS = 400_000
MAX_CHARACTERS = 2**18
MAX_DEPTH = 48
"""Of subschemas that apply to one value, through $ref, allOf and the like."""


class SchemaError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, code="invalid_grammar")


class Unenforceable(SchemaError):
    """One keyword is at fault. A lenient reader goes on without it."""

    def __init__(self, keyword: str, place: str, reason: str) -> None:
        super().__init__(f"The schema's {keyword} at {place} {reason}.")


class Budget:
    """Counts steps and not time, so that a request gets the same grammar however busy its ingress is."""

    def __init__(self, outlines_only: bool = False) -> None:
        self.outlines_only = outlines_only
        """Of a lenient schema, keep only the names and types. It is for a second try, once the sandbox has refused."""
        self.characters = MAX_CHARACTERS
        """That are left for rules."""
        self.pattern_seconds = 0.0
        """Of the pattern sandbox's CPU. Only there is time counted, as a last resort."""
        self._steps = MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        """A step is a few microseconds of work."""
        self._steps -= steps
        if self._steps < 0:
            raise SchemaError(
                "The schema is too complex: it is very large, or its anyOf, oneOf, allOf, not and if "
                "combine in too many ways."
            )
