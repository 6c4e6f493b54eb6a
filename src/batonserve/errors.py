"""The errors whose message is meant for the user."""


class BatonError(Exception):
    """Baton cannot start or go on, for the reason in the message."""


class RequestError(BatonError, ValueError):
    """One request is refused. `param` names the field at fault, and `status` is the HTTP answer."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
