"""Attention reads a sequence's keys once for several drafted rows, and gives each row the bits that it has alone."""

from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
from rig import HAS_GPU, ON_GPU, TRITON_SETS, Rig

from batonserve.kernels.batch import SEGMENT_COUNT
from batonserve.kernels.gpu.paged import QueryTile

Paged = run_path(str(Path(__file__).with_name("test_attention.py")))["Paged"]


@pytest.mark.parametrize("kind", [TRITON_SETS[1], ON_GPU])
@pytest.mark.parametrize(("heads", "rule"), [(4, ()), (3, (17, 1.5, True)), (2, (34,))])
def test_drafts_across_blocks_segments_and_a_windows_edge(kind, heads, rule):
    chunks = [(0, at, 1) for at in range(29, 36)] + [(1, at, 1) for at in range(79, 83)] + [(2, 83, 1)]
    found = []
    for shares_keys in (True, False) if HAS_GPU else (True,):
        rig = Rig(kind, segment=32, heads=heads, kv_heads=1, max_seqs=16, shares_keys=shares_keys)
        if not HAS_GPU:
            rig.kernels.paged.decode_many = QueryTile(8, 2, 2, tma=True)
        paged = Paged(rig, [36, 83, 84], *rule)
        found.append(paged.attend(chunks, padding=2))
    rig.assert_close(found[0], np.concatenate([paged.formula(*chunk) for chunk in chunks]))
    assert np.array_equal(found[0], found[-1])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_size"), [(8, 128), (4, 256), (6, 64)])
def test_published_sizes(heads, head_size):
    chunks = [(index, start + at, 1) for index, start in enumerate((61, 509, 1087)) for at in range(5)]
    sizes = {"heads": heads, "kv_heads": 2, "head_size": head_size, "block_size": 64, "max_length": 2048}
    found = []
    for shares_keys in (True, False):
        paged = Paged(Rig(("triton", "bfloat16"), max_seqs=16, shares_keys=shares_keys, **sizes), [66, 514, 1092])
        found.append(np.concatenate([paged.attend(chunks), paged.attend(chunks[10:14])]))
    assert np.array_equal(*found) and np.isfinite(found[0]).all()


def test_only_one_sequences_rows_in_one_segment_share_an_item():
    rig = Rig(("triton", "float16"), segment=32, heads=4, kv_heads=1, shares_keys=True)
    batch = rig.batch([(at, 1, [0, 1, 2]) for at in range(29, 34)] + [(34, 1, [3, 4, 5])])
    assert rig.backend.download(batch.words)[SEGMENT_COUNT] == 1 + 1 + 2 + 2
