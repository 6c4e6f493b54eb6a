"""The file through which `baton serve` tells its user's other commands the admin key."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

from batonserve.errors import BatonError


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "baton")


def key_file(url: str) -> Path:
    """It is named for the cluster's address, so that no key is sent to another."""
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    return state_folder() / f"admin-{quote(host, safe='')}-{parts.port or 80}.key"


def find_key(url: str) -> str | None:
    try:
        return key_file(url).read_text().strip()
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def stored_key(url: str, key: str) -> Iterator[Path]:
    """Only this user can read the file, from its first byte on."""
    path = key_file(url)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(f"{key}\n")
        os.replace(file.name, path)
    except OSError as error:
        raise BatonError(f"Cannot store the admin key: {error}. Set $XDG_STATE_HOME or $BATON_ADMIN_KEY.") from None
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
