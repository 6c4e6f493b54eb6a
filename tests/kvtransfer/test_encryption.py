"""What someone between a reader and an owner sees, and what comes of changing it."""

import contextlib
import socket
import threading

import msgspec
import numpy as np
import pytest
from owner import SECRET

from batonserve.kvtransfer import Endpoint, Options, Pool

KV = np.random.default_rng(0).integers(0, 256, (2, 6, 300_000), np.uint8)
PAIRS = [(0, 4), (1, 5), (3, 1)]


@contextlib.contextmanager
def relay(owner, to_owner, to_reader):
    """Gives the owner's descriptor by way of the relay, and what the owner has sent."""
    seen = bytearray()

    def pump(source, target, edit, kept):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(edit(data, len(kept)))
                kept += data
            target.shutdown(socket.SHUT_WR)

    def serve():
        with listener.accept()[0] as reader, socket.create_connection((owner.host, owner.port)) as upstream:
            threading.Thread(target=pump, args=(reader, upstream, to_owner, bytearray()), daemon=True).start()
            pump(upstream, reader, to_reader, seen)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield msgspec.structs.replace(owner, port=listener.getsockname()[1]), seen


def unchanged(data, _offset):
    return data


def read(owner_encrypts=True, reader_encrypts=True, to_owner=unchanged, to_reader=unchanged):
    """Gives the error of two reads of the same blocks, and what went over the wire."""
    ours = np.zeros_like(KV)
    with (
        Endpoint(Pool.over(KV.copy()), SECRET, Options("tcp", tcp_encryption=owner_encrypts)) as owner,
        Endpoint(Pool.over(ours), SECRET, Options("tcp", tcp_encryption=reader_encrypts)) as reader,
        relay(owner.descriptor, to_owner, to_reader) as (descriptor, seen),
    ):
        error = reader.read(descriptor, PAIRS).exception() or reader.read(descriptor, PAIRS).exception()
    assert error or np.array_equal(ours[:, [0, 1, 3]], KV[:, [4, 5, 1]])
    return error, bytes(seen)


@pytest.mark.parametrize(("owner", "reader", "plain"), [(True, True, 0), (False, True, 0), (False, False, 2)])
def test_kv_crosses_in_the_clear_only_if_both_sides_say_so(owner, reader, plain):
    error, seen = read(owner, reader)
    assert not error and seen.count(KV[0, 4, :64].tobytes()) == plain
    assert seen.count(seen[10_000:10_064]) == (plain or 1)  # the second read has another key


def test_encryption_is_the_default_and_an_owner_insists_on_it():
    assert Options().tcp_encryption
    error, seen = read(reader_encrypts=False)
    assert "only encrypted" in str(error) and len(seen) < 1000


def test_a_changed_byte_fails_the_read():
    def flip(data, offset):
        place = 700_000 - offset
        return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] if 0 <= place < len(data) else data

    assert "changed on their way" in str(read(to_reader=flip)[0])


def test_other_blocks_cannot_be_passed_off_as_the_wanted_ones():
    def redirect(data, _offset):
        return data.replace(msgspec.msgpack.encode([4, 5, 1]), msgspec.msgpack.encode([4, 5, 2]))

    assert "changed on their way" in str(read(to_owner=redirect)[0])
