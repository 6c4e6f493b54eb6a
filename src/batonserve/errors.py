"""The errors whose message is meant for the user."""


class BatonError(Exception):
    """Baton cannot start or go on, for the reason in the message."""


class RequestError(BatonError, ValueError):
    """One request is refused. `param` names the field at fault, and `status` is the HTTP answer."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None, retry_after: int = 1
    ) -> None:
        """`retry_after` is in seconds, for the statuses 429 and 503."""
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after
