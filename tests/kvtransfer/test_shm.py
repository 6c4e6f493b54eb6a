import gc

import msgspec
import numpy as np
import pytest
from rig import Rig

from batonserve.kvtransfer.shm import SharedMemory
from batonserve.kvtransfer.transport import TransferError
from batonserve.messages import PoolLayout


def pool(blocks, block_bytes=64):
    transport = SharedMemory(Rig(("cpu", "float32")).kernels)
    return transport, transport.allocate(PoolLayout(3, blocks, block_bytes)).array.reshape(3, blocks, block_bytes)


def test_scattered_blocks_move_between_pools_of_different_sizes():
    (source, theirs), (reader, ours) = pool(9), pool(4)
    theirs[...] = np.random.default_rng(0).integers(1, 256, theirs.shape)
    assert reader.read(source.descriptor, [(3, 8), (0, 2)]).result() == 2 * 3 * 64
    assert np.array_equal(ours[:, [3, 0]], theirs[:, [8, 2]]) and not ours[:, 1:3].any()


def test_reads_that_cannot_be_right_fail(tmp_path):
    (source, _), (reader, ours) = pool(9), pool(4)
    good, gone = source.descriptor, pool(9)[0].descriptor
    gc.collect()
    for descriptor, pair, message in [
        (good, (4, 0), "outside"),
        (good, (0, -1), "outside"),
        (pool(9, 128)[0].descriptor, (0, 0), "the peer has"),
        (msgspec.structs.replace(good, layout=PoolLayout(3, 99, 64)), (0, 50), "cannot map"),
        (msgspec.structs.replace(good, handle=bytes(tmp_path)), (0, 0), "not that of"),
        (gone, (0, 0), "gone|cannot map"),
    ]:
        with pytest.raises(TransferError, match=message):
            reader.read(descriptor, [pair]).result()
    assert not ours.any()
