"""One contract for the tensor seam, on whichever framework `--backend` names."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rig import BACKEND, Rig
from served import ENVIRONMENT

from batonserve import BatonError
from batonserve.cluster.local.processes import free_port
from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import backend_class
from batonserve.kernels.host_memory import copy_bytes
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import NUMPY_TYPES, Tensor
from batonserve.kernels.uploader import Uploader


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request):
    return Rig(("cpu" if request.param == "cpu" else "triton", "float32"))


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_views_share_memory_and_keep_it_alive(rig, dtype):
    values, whole = np.arange(6).reshape(2, 3).astype(NUMPY_TYPES[dtype]), rig.backend.zeros((5, 3), dtype)
    source = Tensor.over(values).view(values.shape, dtype)
    rig.backend.copy(whole[1:3], source)
    tail = whole[2:]
    del whole
    gc.collect(1)  # the oldest generation has every imported module, and takes seconds
    rig.backend.upload(np.ones((5, 3), NUMPY_TYPES[dtype]))
    assert rig.backend.download(tail).tolist() == [[3, 4, 5], [0, 0, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="cannot copy"):
        rig.backend.copy(tail, source)


def test_pinned_copies_have_landed_once_their_event_has(rig):
    backend, size = rig.backend, (1 << 20,)
    outward, inward, middle = backend.pinned(size, "int32"), backend.pinned(size, "int32"), backend.empty(size, "int32")
    assert not inward.array.any()
    outward.array[...] = np.arange(*size)
    backend.copy(middle, outward)
    backend.copy(inward, middle)
    backend.record().synchronize()
    assert np.array_equal(inward.array, outward.array)


def test_the_vendors_product_fills_a_slice_in_place(rig):
    x, weight, out = rig.values(9, 24), rig.values(24, 24), rig.poison(8, 24)
    rig.backend.matmul(rig.put(x)[4:], rig.put(weight), out[2:7])
    rig.assert_close(rig.get(out)[2:7], x[4:] @ weight.T)
    assert np.isnan(rig.get(out)[[0, 1, 7]]).all()


def test_a_replay_reads_the_inputs_of_its_time(rig):
    weight = rig.values(16, 16)
    x, matrix, product, out = rig.put(rig.values(4, 16)), rig.put(weight), rig.poison(4, 16), rig.poison(2, 16)
    rows = rig.ints([3, 0])

    def work():
        rig.backend.matmul(x, matrix, product)
        rig.kernels.gather(product, rows, out)

    work()
    replay = rig.backend.capture(work)
    rig.backend.copy(x, rig.put(later := rig.values(4, 16)))
    replay()
    rig.assert_close(rig.get(out), (later @ weight.T)[[3, 0]])


@pytest.mark.gpu
def test_no_garbage_is_freed_during_a_capture():
    backend = backend_class(BACKEND)("cuda")
    source, target = backend.upload(np.arange(4, dtype=np.int32)), backend.zeros((4,), "int32")
    cycle = [backend.host_memory(2**20), Releasable(backend)]
    cycle.append(cycle)
    last_reference = [cycle]
    del cycle

    def work():
        last_reference.clear()
        assert [[] for _ in range(10**6)]  # which would start a collection
        backend.copy(target, source)

    backend.capture(work)()
    assert gc.isenabled() and backend.download(target).tolist() == [0, 1, 2, 3]


def test_threads_upload_from_pageable_and_from_pinned_memory(rig):
    backend, size = rig.backend, 3 * 2**23 + 5
    values = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    pinned = backend.host_memory(size)
    copy_bytes(pinned.array, values)
    sources = [pinned, Tensor.over(values), Tensor.over(values[7:]), Tensor.over(values[:9])]
    targets = [backend.zeros(source.shape, "uint8") for source in sources]
    uploader, stream = Uploader(backend), backend.stream() if backend.device == "cuda" else 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(uploader.copy, targets, sources, [stream] * 4))
    for target, expected in zip(targets, (values, values, values[7:], values[:9]), strict=True):
        assert np.array_equal(backend.download(target), expected)
    assert backend.device == "cpu" or [cuda_driver.is_pinned(each.address) for each in sources[:2]] == [True, False]


def test_another_thread_copies_blocks_aside_through_host_memory(rig):
    backend = rig.backend
    source, target = rig.ints([[[1], [2], [3]], [[4], [5], [6]]]), backend.zeros((2, 3, 1), "int32")
    host = backend.host_memory(16).view((2, 2, 1), "int32")
    backend.record().synchronize()

    def read():
        backend.copy_blocks_aside(host, source, [(0, 1), (1, 2)])
        backend.copy_blocks_aside(target, host, [(2, 0), (0, 1)])
        with backend.aside():
            return backend.device == "cuda" and backend.stream()

    with ThreadPoolExecutor(1) as pool:
        side = pool.submit(read).result()
    assert backend.download(target).tolist() == [[[3], [0], [2]], [[6], [0], [5]]]
    assert not side or side != backend.stream()


@pytest.mark.gpu
def test_memory_is_counted():
    backend = backend_class(BACKEND)("cuda")
    before, tensor = backend.memory_in_use(), backend.empty((2**30,), "uint8")
    assert backend.memory_in_use() >= before + tensor.nbytes // 2
    assert 0 < backend.memory_free() < backend.card().memory - tensor.nbytes


RANK = """
import sys
import numpy as np
from batonserve.kernels.backend import backend_class

name, device, rank, port = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
backend = backend_class(name)(device)
group = backend.join(rank, 2, "127.0.0.1", port)
mine = backend.upload(np.arange(6, dtype=np.uint16).reshape(2, 3) + 10 * rank)
out = backend.zeros((3, 2, 3), "bfloat16")
group.all_gather(out[0], mine[1])
group.all_to_all(out[1], mine)
backend.copy(out[2], mine)
group.broadcast(out[2], 1)
print("result", backend.download(out)[:, :, 0].tolist(), [name for name in ("torch", "paddle") if name in sys.modules])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_collectives_between_two_processes_that_import_one_framework(device):
    if device == "cuda" and backend_class(BACKEND).gpu_count() < 2:
        pytest.skip("needs two GPUs")
    port = str(free_port())

    def run(rank):
        environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": rank}
        command = [sys.executable, "-c", RANK, BACKEND, device, rank, port]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        for rank, result in enumerate(pool.map(run, "01")):
            assert f"result {[[3, 13], [3 * rank, 10 + 3 * rank], [10, 13]]} {[BACKEND]}" in result.stdout, (
                result.stderr
            )


def test_a_framework_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, "batonserve.kernels.paddle_backend", raising=False)
    with pytest.raises(BatonError, match="extra 'paddle'"):
        backend_class("paddle")
