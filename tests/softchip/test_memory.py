"""Arguments overlap on the software chip exactly as they do on the host."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.softchip.memory import Memory

PARTS = st.tuples(st.integers(0, 1), st.integers(0, 60), st.integers(1, 60), st.sampled_from([1, 2, 4, 8]))


@given(st.lists(PARTS, min_size=1, max_size=5))
def test_a_write_through_one_argument_shows_in_those_that_overlap_it(parts):
    def views(stores):
        dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return [stores[store].view(dtypes[size])[start : start + count] for store, start, count, size in parts]

    ours = [torch.randint(0, 255, (1024,), dtype=torch.uint8) for _ in range(2)]
    wanted = [store.clone() for store in ours]
    memory = Memory(views(ours))
    with memory.file:
        for tensors in memory.tensors(), views(wanted):
            for tensor, step in zip(tensors, itertools.count(1)):
                tensor += step
    memory.copy_back()
    assert all(map(torch.equal, ours, wanted))
