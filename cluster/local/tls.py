"""Checks the files for HTTPS, before Serve would fail on them with a traceback."""

import ssl
from pathlib import Path
from typing import NoReturn

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from batonserve.errors import BatonError
from batonserve.settings import Settings


def own_certificate(settings: Settings) -> str | None:
    """The server's, without the rest of its chain. Raises unless it can be served."""
    if not settings.ssl_certfile:
        return None
    try:
        chain = x509.load_pem_x509_certificates(Path(settings.ssl_certfile).read_bytes())
    except OSError as error:
        raise BatonError(f"Cannot read --ssl-certfile: {error}") from None
    except ValueError:
        raise BatonError(f"--ssl-certfile {settings.ssl_certfile} has no certificate in PEM format.") from None
    key = settings.ssl_keyfile or settings.ssl_certfile
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.ssl_certfile, key, _refuse_passphrase)
    except ssl.SSLError:
        raise BatonError(
            f"{key} does not have the certificate's private key. Name its file in --ssl-keyfile."
        ) from None
    except OSError as error:
        raise BatonError(f"Cannot read --ssl-keyfile {key}: {error.strerror}.") from None
    return chain[0].public_bytes(Encoding.PEM).decode()


def _refuse_passphrase() -> NoReturn:
    raise BatonError("The private key has a passphrase, which no replica could ask for. Remove it with `openssl pkey`.")
