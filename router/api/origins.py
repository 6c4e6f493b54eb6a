"""Keeps web pages away from a server that has no API key.

Any page that its user opens can send a POST to it. By pointing its own name at the loopback, it can read replies too.
"""

import ipaddress
from urllib.parse import urlsplit

from batonserve.errors import RequestError
from batonserve.settings import Settings


def foreign_caller(settings: Settings, host: str | None, origin: str | None) -> RequestError | None:
    """`host` and `origin` are the request's headers. A page cannot choose either."""
    allowed = settings.allowed_origins or ()
    if "*" in allowed:
        return None
    if origin and origin.lower() not in allowed and origin.lower().partition("://")[2] != (host or "").lower():
        message = f"Pages from {origin!r:.100} may not call this server. Name their origin in --allowed-origins."
        return RequestError(message, status=403, code="origin_not_allowed")
    if host and _is_loopback(settings.host) and not _is_own_name(_name(f"//{host}"), allowed):
        message = (
            f"This server listens on the loopback, and does not answer as {host!r:.100}. "
            "Behind a proxy, set --api-key, or name the proxy's URL in --allowed-origins."
        )
        return RequestError(message, status=403, code="host_not_allowed")
    return None


def _is_own_name(name: str, allowed: tuple[str, ...]) -> bool:
    """Only a name that DNS resolves can be pointed at this server, so any address will do."""
    local = name == "localhost" or name.endswith(".localhost") or name == "host.docker.internal"
    return local or _address(name) is not None or name in map(_name, allowed)


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
