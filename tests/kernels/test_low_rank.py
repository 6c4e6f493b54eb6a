import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, Rig

from batonserve.kernels.adapter_table_sets import table_kernels
from batonserve.kernels.draws import RESULT_WORDS, TOKEN
from batonserve.kernels.experts import Groups
from batonserve.kernels.low_rank import LowRank

ROWS, INPUTS, RANK, WIDTHS, OUTPUTS = 70, 1100, 16, (300, 60, 20), 500


class Adapted:
    def __init__(self, rig):
        self.rig = rig
        self.downs, self.ups = rig.values(3, 3, RANK, INPUTS, scale=0.03), rig.values(3, OUTPUTS, RANK, scale=0.2)
        self.columns = rig.random.permutation(OUTPUTS)[: sum(WIDTHS)]
        self.x, self.base = rig.values(ROWS, INPUTS), rig.values(ROWS, sum(WIDTHS))
        self.adapters = rig.random.permutation(np.repeat([-1, 0, 1, 2], [9, 1, 40, 20]))

    def add(self, rows, order=(0, 1, 2)):
        """Slot `i` has the adapter `order[i]`."""
        rig, order = self.rig, list(order)
        store = np.hstack([np.full((3, 16), np.nan), self.downs.reshape(3, -1), self.ups.reshape(3, -1)])[order]
        scratch = rig.backend.upload(np.full(2 * ROWS * 3 * RANK, np.nan, np.float32))
        weights = LowRank(rig.put(store), 16, 16 + self.downs[0].size, RANK, WIDTHS, rig.ints(self.columns), scratch)
        slots, out = [order.index(a) if a >= 0 else -1 for a in self.adapters[rows]], rig.put(self.base[rows])
        rig.kernels.group(rig.ints(slots), groups := Groups(rig.ints(np.zeros(3)), rig.ints(np.zeros((3, ROWS)))))
        rig.kernels.add_low_rank(rig.put(self.x[rows]), weights, groups, out)
        return rig.get(out)


@pytest.mark.parametrize("kind", ALL_SETS)
def test_each_row_gets_its_own_adapter_or_none(kind):
    case = Adapted(Rig(kind))
    low = np.einsum("ri,rpki->rpk", case.x, case.downs[case.adapters])[:, np.repeat(range(3), WIDTHS)]
    change = (low * case.ups[case.adapters][:, case.columns]).sum(-1)
    found, plain = case.add(slice(None)), case.adapters < 0
    case.rig.assert_close(found[~plain], (case.base + change)[~plain])
    assert plain.any() and np.array_equal(found[plain], case.base[plain])


@pytest.mark.parametrize("kind", EXACT_SETS)
def test_a_row_has_the_same_bits_in_any_company_and_any_slot(kind):
    case = Adapted(Rig(kind))
    whole = case.add(slice(None))
    for rows in (slice(0, 1), slice(33, 34), slice(5, 40), slice(None, None, -1)):
        assert np.array_equal(case.add(rows, order=(2, 0, 1)), whole[rows])


@pytest.mark.parametrize("kind", ALL_SETS)
@pytest.mark.parametrize("width", [16, 1100])
def test_each_row_looks_its_token_up_in_its_own_table_or_none(kind, width):
    rig = Rig(kind)
    tables = rig.values(3, 10, width)
    store = rig.put(np.hstack([tables.reshape(3, -1), np.full((3, 16), np.nan)]))
    results = np.zeros((2, RESULT_WORDS))
    results[:, TOKEN] = 7, 4
    batch = rig.batch([(0, 5, [0])], tokens=[9, 0, -2, 3, -1])
    before = rig.values(5, width)
    out = rig.put(before)
    table_kernels(rig.kernels).look_up(batch, rig.ints(results), rig.ints([2, 0, 1, -1, 2]), store, out)
    assert np.array_equal(rig.get(out), [tables[2, 9], tables[0, 0], tables[1, 4], before[3], tables[2, 7]])
