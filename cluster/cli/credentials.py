"""The files through which `baton serve` tells its user's other commands the admin key and its TLS certificate.

They are named for the cluster's address, so that no key is sent to another.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

from batonserve.errors import BatonError


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "baton")


def find_key(url: str) -> str | None:
    return _read(url, "key")


def find_certificate(url: str) -> str | None:
    return _read(url, "crt")


@contextlib.contextmanager
def stored_key(url: str, key: str) -> Iterator[Path]:
    path = _file(url, "key")
    try:
        _write(path, key)
    except OSError as error:
        raise BatonError(f"Cannot store the admin key: {error}. Set $XDG_STATE_HOME or $BATON_ADMIN_KEY.") from None
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def stored_certificate(url: str, certificate: str | None) -> Iterator[None]:
    """With None, one that a killed cluster has left is removed. Where nothing can be stored, $SSL_CERT_FILE serves."""
    path = _file(url, "crt")
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        if certificate:
            _write(path, certificate)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _file(url: str, kind: str) -> Path:
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return state_folder() / f"admin-{quote(host, safe='')}-{port}.{kind}"


def _read(url: str, kind: str) -> str | None:
    try:
        return _file(url, kind).read_text().strip()
    except (OSError, ValueError):
        return None


def _write(path: Path, text: str) -> None:
    """Only this user can read the file, from its first byte on."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(f"{text}\n")
    os.replace(file.name, path)
