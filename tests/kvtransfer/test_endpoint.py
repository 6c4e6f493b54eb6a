"""The choice of a transport, the guards of an owner, and the throttle."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from owner import LAYOUT, SECRET, make_pool, pattern

from batonserve.kvtransfer import (
    Endpoint,
    Options,
    Pool,
    PoolDescriptor,
    PoolLayout,
    TransferError,
    connection,
    mapped,
    peer,
    tcp,
)
from batonserve.kvtransfer.server import MAX_STRANGERS, Open, Opened
from batonserve.kvtransfer.sharded import ShardedEndpoint
from batonserve.kvtransfer.stage import Wanted
from batonserve.messages import Grain


@pytest.fixture
def endpoint():
    with contextlib.ExitStack() as made:
        yield lambda memory="shared", secret=SECRET, **options: made.enter_context(
            Endpoint(make_pool(memory, pattern()), secret, Options(**options))
        )


ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "src")}


def connect(descriptor):
    return socket.create_connection((descriptor.host, descriptor.port), 60)


def test_auto_picks_for_each_pair(endpoint, monkeypatch):
    reader, near, plain, only_tcp, far = (
        endpoint(),
        endpoint(),
        endpoint("plain"),
        endpoint(transport="tcp"),
        endpoint(),
    )
    far.pool.handle = far.pool.handle[:-32] + b"0" * 32  # as from another container
    owners = near, plain, only_tcp, far, endpoint("plain", host="::1")
    expected = ["shm", *["rdma" if "rdma" in reader.transports else "tcp"] * 4]
    expected[2] = "tcp"
    assert [reader.read(owner.descriptor, [(1, 0)]).result().transport for owner in owners] == expected
    assert list(reader.routes.values()) == expected

    monkeypatch.setattr(mapped, "_machine", lambda: threading.current_thread().name)
    with pytest.raises(TransferError, match="shm: the peer is on another machine"):
        endpoint(transport="shm").read(near.descriptor, [(1, 0)]).result()


def fail_mapped_reads(pool):
    def scribble(target, *_):
        target.array[...] = 0
        raise TransferError("the link is down")

    pool.copy_mapped = scribble


@pytest.mark.parametrize("good_reads", [0, 2])
def test_the_next_transport_takes_over_a_read_that_fails(endpoint, caplog, good_reads):
    owner = endpoint().descriptor
    reader = endpoint()
    reader.transports.pop("rdma", None)
    assert all(reader.read(owner, [(0, 1)]).result().transport == "shm" for _ in range(good_reads))
    fail_mapped_reads(reader.pool)
    reads = [reader.read(owner, [(block, block + 5)]) for block in range(3)]
    assert [read.result().transport for read in reads] == ["tcp"] * 3
    assert np.array_equal(reader.pool.blocks.array[:, :3], pattern()[:, 5:8])
    assert reader.routes == {owner.name: "tcp"}
    assert caplog.messages == [f"Reading KV from {owner.name} by tcp; not shm: the link is down"]


def test_a_transport_that_was_asked_for_is_not_left(endpoint):
    reader = endpoint(transport="shm")
    fail_mapped_reads(reader.pool)
    assert "shm: the link is down" in str(reader.read(endpoint().descriptor, [(0, 1)]).exception())
    assert not reader.routes


def test_a_parallel_group_reports_the_worst_transport_of_its_ranks(endpoint):
    def rank_group(first, second):
        return ShardedEndpoint(first, [(second.descriptor, second.read)], Grain(1, 2))

    owner = rank_group(endpoint(), endpoint()).descriptor
    reader = rank_group(endpoint(), endpoint(transport="tcp"))
    assert reader.read(owner, [(0, 1)], range(4)).result().transport == "tcp"
    assert reader.routes == {owner.name: "tcp"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transport": "pigeon"}, "no transport 'pigeon'"),
        ({"transport": "cuda-ipc"}, "cannot share a SharedPool"),
        ({"transport": "shm", "memory": "plain"}, "cannot share a Pool"),
        ({"rdma_device": "absent0"}, "rdma does not work here"),
        ({"secret": b"short"}, "at least 16 bytes"),
        ({"port": 99999}, "Cannot listen"),
    ],
)
def test_an_endpoint_that_cannot_work_says_why(endpoint, arguments, message):
    with pytest.raises(TransferError, match=message):
        endpoint(**arguments)


def test_the_manuals_example_runs_without_a_framework_or_the_cluster():
    example = (Path(__file__).parents[2] / "docs/transfer.md").read_text().split("```")[1].removeprefix("python")
    check = "import sys; assert not {'torch', 'paddle', 'triton', 'ray', 'redis', 'zmq'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", example + check], env=ENVIRONMENT, check=True)


def test_shared_blocks_of_whole_cache_lines():
    theirs = pattern(PoolLayout(3, 5, 192))
    with (
        Endpoint(make_pool("shared", theirs), SECRET) as owner,
        Endpoint(make_pool("shared", 0 * theirs), SECRET) as reader,
    ):
        reader.read(owner.descriptor, [(3, 4), (0, 1)], range(1, 3)).result()
    expected = 0 * theirs
    expected[1:, [3, 0]] = theirs[1:, [4, 1]]
    assert np.array_equal(reader.pool.blocks.array, expected)


def test_an_array_of_any_type_is_registered_in_place():
    theirs, ours = np.arange(48, dtype=np.float16).reshape(2, 3, 2, 4), np.zeros((2, 1, 8), np.float16)
    with Endpoint(Pool.over(theirs), SECRET) as owner, Endpoint(Pool.over(ours), SECRET) as reader:
        reader.read(owner.descriptor, [(0, 2)]).result()
    assert np.array_equal(ours[:, 0], theirs[:, 2].reshape(2, 8))
    assert "closed" in str(reader.read(owner.descriptor, [(0, 2)]).exception())
    with pytest.raises(TransferError, match="contiguous"):
        Pool.over(theirs[:, ::2])


@pytest.mark.parametrize("wanted", [Wanted(0, 4, [700]), Wanted(0, 4, [-1]), Wanted(0, 5, [0]), Wanted(2, 2, [0])])
def test_the_owner_checks_ranges_too(endpoint, wanted):
    owner = endpoint().descriptor
    with contextlib.closing(connection.Connection(connect(owner), 60)) as asking:
        asking.prove(SECRET, owner.name)
        asking.send(Open("tcp"))
        asking.receive(Opened)
        asking.send(tcp._Terms(encrypted=True))
        asking.receive(tcp._Coming)
        asking.send(wanted)
        with pytest.raises(TransferError, match="outside"):
            asking.receive(Opened)


def test_strangers_get_no_handle_and_keep_out_no_peer(endpoint):
    owner = endpoint(timeout=600)
    with contextlib.ExitStack() as made:
        silent = [made.enter_context(connect(owner.descriptor)) for _ in range(MAX_STRANGERS + 5)]
        for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", b"\0\0\0\0"):
            with connect(owner.descriptor) as stranger, contextlib.suppress(ConnectionResetError):
                stranger.sendall(noise)
                assert b"/proc" not in stranger.makefile("rb").read()
        assert endpoint().read(owner.descriptor, [(0, 1)]).result().transport == "shm"
        assert b"/proc" not in silent[0].makefile("rb").read()  # it was closed to make room


def test_an_owner_without_the_secret_is_not_believed(endpoint):
    def pose(listener):
        with contextlib.closing(connection.Connection(listener.accept()[0], 60)) as posing:
            posing.send(connection._Hello("pool", b"nonce"))
            posing.send(posing.receive(connection._Proof))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pose, args=[listener]).start()
        read = endpoint().read(PoolDescriptor("pool", *listener.getsockname(), LAYOUT), [(0, 0)])
        assert "the owner's secret" in str(read.exception())


def test_the_throttle_shares_one_rate_among_reads(monkeypatch):
    naps = []
    monkeypatch.setattr(peer, "time", type("Clock", (), {"monotonic": lambda: 10.0, "sleep": naps.append}))
    throttle = peer.Throttle(100)
    for started in (5, 10, 10):
        throttle.pace(started, 200)
    assert naps == [0, 2, 4]
