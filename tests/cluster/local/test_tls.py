"""The files that `--ssl-certfile` and `--ssl-keyfile` name."""

import subprocess

import pytest
from served import self_signed

from batonserve import BatonError
from batonserve.cluster.local.tls import own_certificate
from batonserve.settings import make_settings


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = self_signed(folder)
    other, other_key = self_signed(tmp_path_factory.mktemp("other"))
    (folder / "other-key.pem").write_bytes(other_key.read_bytes())
    whole = "A title\n" + key.read_text() + certificate.read_text() + other.read_text()
    (folder / "whole.pem").write_text(whole, newline="\r\n")
    locking = ["openssl", "pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", folder / "locked.pem"]
    subprocess.run(locking, check=True)
    return folder


def check(folder, certificate, key):
    paths = {"ssl_certfile": certificate and folder / certificate, "ssl_keyfile": key and folder / key}
    return own_certificate(make_settings(model="toy", **paths))


def test_only_the_servers_own_certificate_is_passed_on(files):
    own = (files / "certificate.pem").read_text()
    assert check(files, "certificate.pem", "key.pem") == check(files, "whole.pem", None) == own


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (None, "key.pem", "needs --ssl-certfile"),
        ("absent.pem", "key.pem", "Cannot read --ssl-certfile"),
        ("key.pem", "certificate.pem", "has no certificate"),
        ("certificate.pem", None, "Name its file in --ssl-keyfile"),
        ("certificate.pem", "absent.pem", "Cannot read --ssl-keyfile"),
        ("certificate.pem", "other-key.pem", "does not have the certificate's private key"),
        ("certificate.pem", "locked.pem", "has a passphrase"),
    ],
)
def test_a_mistake_is_named(files, certificate, key, message):
    with pytest.raises(BatonError, match=message):
        check(files, certificate, key)
