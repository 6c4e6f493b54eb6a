"""One contract for every transport, each read crossing between processes."""

import contextlib
import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from owner import LAYOUT, PIECE_BYTES, SECRET, Owner, backend, contents, make_pool, pattern

from batonserve.kvtransfer import Endpoint, Options, PoolLayout, TransferError, stage

OURS = PoolLayout(LAYOUT.layers, 650, LAYOUT.block_bytes)
rdma, gpu = pytest.mark.rdma, pytest.mark.gpu


def case(transport, theirs, ours, *marks):
    return pytest.param((transport, theirs, ours), marks=marks, id=f"{transport}-{theirs}-to-{ours}")


CASES = [
    case("shm", "shared", "shared"),
    case("cuda-ipc", "gpu", "gpu", gpu),
    case("tcp", "plain", "plain"),
    case("tcp", "opaque", "plain"),
    case("tcp", "plain", "opaque"),
    case("tcp", "gpu", "gpu", gpu),
    case("rdma", "shared", "plain", rdma),
    case("rdma", "opaque", "plain", rdma),
    case("rdma", "plain", "opaque", rdma),
    case("rdma", "gpu", "gpu", pytest.mark.gpudirect),
]


class Pair:
    def __init__(self, transport, theirs, ours):
        self.transport, self.theirs, self.ours = transport, theirs, ours
        self.made = contextlib.ExitStack()

    def options(self, memory, **changes):
        return dataclasses.replace(Options(self.transport, timeout=120, rdma_direct=memory != "opaque"), **changes)

    def start_owner(self, **changes):
        self.made.callback((owner := Owner(self.theirs, self.options(self.theirs, **changes))).kill)
        return owner

    def reader(self, secret=SECRET, **changes):
        pool = make_pool(self.ours, np.zeros_like(pattern(OURS)))
        return self.made.enter_context(Endpoint(pool, secret, self.options(self.ours, **changes)))


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    pair = Pair(*request.param)
    with pair.made, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "PIECE_BYTES", PIECE_BYTES)
        pair.owner = pair.start_owner()
        yield pair


def assert_reads(reader, owner, pairs=((3, 8), (0, 2)), layers=None):
    expected, rows = contents(reader.pool).copy(), slice(layers.start, layers.stop) if layers else slice(None)
    expected[rows, [to for to, _ in pairs]] = pattern()[rows, [origin for _, origin in pairs]]
    receipt = reader.read(owner.descriptor, pairs, layers).result()
    assert np.array_equal(contents(reader.pool), expected)
    return receipt


def until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("the condition never came to hold")


@pytest.mark.parametrize("layers", [None, range(1, 3), range(3, 4)], ids=str)
def test_scattered_blocks_and_runs_move_between_pools_of_different_sizes(pair, layers):
    reader, random = pair.reader(), np.random.default_rng(1)
    pairs = [*zip(random.permutation(600), random.integers(700, size=600), strict=True)]
    pairs += zip(range(620, 650), range(670, 700), strict=True)
    receipt = assert_reads(reader, pair.owner, pairs, layers)
    assert (receipt.nbytes, receipt.transport) == (630 * len(layers or "four") * 260, pair.transport)
    assert reader.routes == {pair.owner.descriptor.name: pair.transport}


def test_reads_of_two_readers_are_under_way_together_and_keep_their_order(pair):
    readers, peer = [pair.reader(), pair.reader()], pair.owner.descriptor
    reads = [reader.read(peer, [(0, i), (i, i)]) for i in range(1, 30) for reader in readers]
    assert not reads[-1].cancel() and readers[0].read(peer, []).result().nbytes == 0
    assert all(read.result().nbytes for read in reads)
    assert all(np.array_equal(contents(r.pool)[:, :30], pattern()[:, [29, *range(1, 30)]]) for r in readers)


def test_reads_that_cannot_be_right_fail_and_cost_the_next_nothing(pair):
    reader, good = pair.reader(), pair.owner.descriptor
    for descriptor, pairs, layers, message in [
        (good, [(650, 0)], None, "outside"),
        (good, [(0, 700)], None, "outside"),
        (good, [(0, -1)], None, "outside"),
        (good, [(0, 0)], range(2, 5), "outside"),
        (good, [(0, 0), (0, 1)], None, "aimed at one"),
        (replace(good, layout=PoolLayout(4, 700, 264)), [(0, 0)], None, "the peer has"),
        (replace(good, layout=PoolLayout(4, 9999, 260)), [(0, 5000)], None, "not the descriptor's"),
    ]:
        with pytest.raises(TransferError, match=message):
            reader.read(descriptor, pairs, layers).result()
    assert not contents(reader.pool).any()
    assert_reads(reader, pair.owner)


def test_a_reader_without_the_secret_gets_nothing(pair):
    stranger = pair.reader(b"another cluster's secret")
    with pytest.raises(TransferError, match="secret"):
        stranger.read(pair.owner.descriptor, [(0, 0)]).result()
    assert not contents(stranger.pool).any() and not stranger.routes


def test_a_broken_connection_is_made_again(pair):
    reader = pair.reader()
    assert_reads(reader, pair.owner)
    reader._peers[pair.owner.descriptor]._connection.interrupt()
    assert_reads(reader, pair.owner, [(9, 99)])


def test_a_frozen_owner_then_a_killed_one_then_another_at_its_address(pair):
    owner, reader = pair.start_owner(), pair.reader()
    assert_reads(reader, owner)
    os.kill(owner.process.pid, signal.SIGSTOP)
    threads = Path(f"/proc/{owner.process.pid}/task")
    until(lambda: all("(stopped)" in status.read_text() for status in threads.glob("*/status")))
    if pair.transport != "tcp" and pair.theirs != "opaque":
        assert_reads(reader, owner, [(5, 5)])  # one-sided
    else:
        reader._peers[owner.descriptor]._connection._socket.settimeout(2)
        reads = [reader.read(owner.descriptor, [(5, 5)]) for _ in range(20)]
        assert_reads(reader, pair.owner, [(6, 6)])
        assert all("timed out" in str(read.exception()) for read in reads)

    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:baton-kv-")

    before = mapped()
    owner.kill()
    until(lambda: owner.descriptor not in reader._peers)
    assert pair.transport != "shm" or mapped() < before

    successor = pair.start_owner(port=owner.descriptor.port)
    with pytest.raises(TransferError, match="another has its address"):
        reader.read(owner.descriptor, [(0, 0)]).result()
    assert_reads(reader, successor, [(7, 7)])


@gpu
def test_a_dead_owners_gpu_memory_returns():
    pair = Pair("cuda-ipc", "gpu", "gpu")
    with pair.made:
        reader = pair.reader()
        free, owner = backend().memory_free(), Owner("gpu", Options(), blocks=2**20)
        pair.made.callback(owner.kill)
        assert reader.read(owner.descriptor, [(0, 0)]).result().transport == "cuda-ipc"
        owner.kill()
        until(lambda: not reader.routes and backend().memory_free() > free - owner.descriptor.layout.nbytes // 4)


def test_an_owner_killed_under_a_read_gives_the_bytes_or_an_error(pair):
    owner, reader = pair.start_owner(), pair.reader()
    assert_reads(reader, owner)
    whole = [(block, block) for block in range(650)]
    reads = [reader.read(owner.descriptor, whole) for _ in range(200)]
    owner.kill()
    assert all(isinstance(read.exception(), TransferError | None) for read in reads)
    assert reads[-1].exception() or np.array_equal(contents(reader.pool), pattern()[:, :650])
    until(lambda: not reader.routes)
    assert isinstance(reader.read(owner.descriptor, whole).exception(), TransferError)
    assert_reads(reader, pair.owner, whole)
