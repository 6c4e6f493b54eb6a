"""What is particular to RDMA. Tests marked `rdma` need a device, and the slow tier gives them Soft-RoCE."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from owner import SECRET, Owner, make_pool, pattern

from batonserve.kvtransfer import Endpoint, Options, TransferError

ROOT = Path(__file__).parents[2]


def endpoint(memory="plain", **options):
    return Endpoint(make_pool(memory, np.zeros_like(pattern())), SECRET, Options(timeout=120, **options))


@pytest.fixture
def owner():
    yield (owner := Owner("plain", Options(timeout=120)))
    owner.kill()


@pytest.mark.rdma
def test_auto_takes_rdma_before_tcp_and_a_named_device_and_gid_work(owner):
    with endpoint() as reader:
        assert reader.read(owner.descriptor, [(0, 0)]).result().transport == "rdma"
        port = reader.transports["rdma"]._port
    with endpoint(rdma_device=f"{port.context.name}:{port.number}", rdma_gid_index=port.gid_index) as reader:
        assert reader.read(owner.descriptor, [(0, 0)]).result().transport == "rdma"
    with pytest.raises(TransferError, match=f"The devices are: .*{port.context.name}"):
        endpoint(rdma_device="absent0")
    with pytest.raises(TransferError, match="find the GID"):
        endpoint(rdma_gid_index=255)


@pytest.mark.rdma
def test_a_pool_that_the_driver_will_not_register_is_staged(owner):
    pool = make_pool("plain", np.zeros_like(pattern()))
    real, pool.blocks.address = pool.blocks.address, 4096  # as with GPU memory, the kernel finds no pages there
    with Endpoint(pool, SECRET, Options("rdma", timeout=120)) as reader:
        pool.blocks.address = real
        reader.read(owner.descriptor, [(1, 2)]).result()
        assert reader._peers[owner.descriptor]._link._end.stage
    assert np.array_equal(pool.blocks.array[:, 1], pattern()[:, 2])


@pytest.mark.rdma
def test_the_nic_refuses_a_read_outside_the_pool_and_the_reader_reconnects(owner):
    with endpoint(transport="rdma") as reader:
        reader.read(owner.descriptor, [(0, 0)]).result()
        reader._peers[owner.descriptor]._link._their_blocks += 1
        with pytest.raises(TransferError, match=r"(?i)remote access"):
            reader.read(owner.descriptor, [(1, 699)]).result()
        reader.read(owner.descriptor, [(1, 699)]).result()
        assert np.array_equal(reader.pool.blocks.array[:, 1], pattern()[:, 699])


@pytest.mark.rdma
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("good_reads", [0, 1])
def test_tcp_takes_over_when_the_nic_fails_real_reads(owner, caplog, monkeypatch, direct, good_reads):
    from batonserve.kvtransfer.verbs import QueuePair

    read = QueuePair.read

    def failing_beyond_a_byte(queue, spans, our_key, their_key, timeout):
        read(queue, spans, our_key, their_key ^ (spans[0][2] > 1), timeout)

    with endpoint(rdma_direct=direct) as reader:
        assert all(reader.read(owner.descriptor, [(0, 0)]).result().transport == "rdma" for _ in range(good_reads))
        monkeypatch.setattr(QueuePair, "read", failing_beyond_a_byte)
        assert reader.read(owner.descriptor, [(1, 2)]).result().transport == "tcp"
        assert reader.routes == {owner.descriptor.name: "tcp"}
    assert np.array_equal(reader.pool.blocks.array[:, 1], pattern()[:, 2])
    assert "by tcp; not rdma: an RDMA read failed" in caplog.text


@pytest.mark.rdma
def test_tcp_takes_over_when_reads_land_in_other_memory_without_an_error(owner, caplog):
    pool = make_pool("plain", np.zeros_like(pattern()))
    real = pool.blocks
    pool.blocks = registered = make_pool("plain", np.zeros_like(pattern())).blocks
    with Endpoint(pool, SECRET, Options(timeout=120)) as reader:
        pool.blocks = real
        assert reader.read(owner.descriptor, [(1, 2)]).result().transport == "tcp"
    assert registered.array.any() and np.array_equal(real.array[:, 1], pattern()[:, 2])
    assert "did not bring the owner's bytes" in caplog.text


@pytest.mark.rdma
def test_a_read_from_a_killed_owner_fails_in_the_nic_even_if_the_connection_stays_silent(owner):
    with endpoint(transport="rdma") as reader:
        reader.read(owner.descriptor, [(0, 0)]).result()
        reader._peers[owner.descriptor]._connection.stirs = lambda wait: False
        owner.kill()
        with pytest.raises(TransferError, match=r"(?i)retry"):
            reader.read(owner.descriptor, [(1, 1)]).result()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_all_that_needs_a_device_passes_on_soft_roce(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # The shared conftest imports a tensor framework, which takes minutes under emulation.
    tests = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-m", "rdma", "tests/kvtransfer"]
    run = subprocess.run([ROOT / "scripts/soft-roce", *tests], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout and "skipped" not in run.stdout, run.stdout + run.stderr
