"""The limit on open files. Each request holds a socket, and a login or a systemd unit starts with 1,024 descriptors."""

import logging
import resource

from batonserve.errors import BatonError
from batonserve.settings import Settings

_SPARE = 512
"""For an ingress's own files, its connections to workers, and the requests that it refuses."""
_AMPLE = 2**18
_log = logging.getLogger(__name__)


def raise_open_files_limit(settings: Settings) -> int:
    """Gives the new limit, which children inherit. Raises if a `max_concurrency` that was asked for exceeds it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, max(soft, _AMPLE, settings.max_concurrency + _SPARE))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    is_asked_for = "max_concurrency" in settings.model_fields_set
    if limit <= _SPARE or (is_asked_for and limit < settings.max_concurrency + _SPARE):
        raise BatonError(f"{_shortage(settings, limit)} Or lower --max-concurrency.")
    return limit


def fit_concurrency(settings: Settings) -> Settings:
    """Lower the default `max_concurrency` to what this process can hold, so that further requests get 429."""
    limit = raise_open_files_limit(settings)
    room = limit - _SPARE
    if room >= settings.max_concurrency:
        return settings
    _log.warning("This ingress takes only %d requests at once. %s", room, _shortage(settings, limit))
    return settings.model_copy(update={"max_concurrency": room})


def _shortage(settings: Settings, limit: int) -> str:
    return (
        f"--max-concurrency {settings.max_concurrency} needs {settings.max_concurrency + _SPARE} open files, and the "
        f"hard limit is {limit}. Raise nofile in /etc/security/limits.conf, LimitNOFILE in the systemd unit, or "
        "Docker's --ulimit nofile."
    )
