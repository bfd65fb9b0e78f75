"""The page tables on a device, which is sent only what has changed."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore.worker.cache.page_tables import PageTables, TableRows
from mmcore.worker.transfers import upload_written

CPU = torch.device("cpu")


def remote(shape, stride, **layout):
    """Its `device` is other memory than its `host`, as on a GPU."""
    tables = PageTables(shape, torch.device("meta"), stride, **layout)
    tables.device = torch.zeros(tables.host.shape, dtype=torch.int32)
    return tables


# A run grows, loses its end in a rollback, moves its window on, or starts again on other blocks.
CHANGES = st.sampled_from(["none", "grow", "grow", "shrink", "slide", "restart"])
STEPS = st.tuples(
    st.dictionaries(st.integers(0, 5), CHANGES, min_size=1, max_size=3), st.booleans()
)


@settings(max_examples=150)
@given(st.lists(STEPS, max_size=12), st.integers(1, 2), st.sampled_from([(0,), (0, 2, 4)]))
def test_the_device_has_each_runs_pages_whatever_came_before(steps, parts, offsets):
    rows, tables = TableRows(3), remote((3, 16 * len(offsets)), 7, parts=parts, offsets=offsets)
    numbers, blocks = iter(range(1, 999)), {run: [] for run in range(6)}
    for changes, upload_fails in steps:
        for run, change in changes.items():
            own = blocks[run]
            if change in ("shrink", "slide", "restart"):
                del own[
                    {"shrink": slice(-parts, None), "slide": slice(parts)}.get(change, slice(99))
                ]
            if change in ("grow", "slide", "restart") or not own:
                own += [next(numbers) for _ in range(parts)]
        places = rows.of([*changes])
        tables.hold(places, [blocks[run] for run in changes])
        if upload_fails:
            continue
        if tables.outgoing().size:
            upload_written([tables], CPU)

        for run, row in zip(changes, places, strict=True):
            for part, table in enumerate(tables.device.view(parts, 3, -1)):
                pages = [7 * block + at for block in blocks[run][part::parts] for at in offsets]
                assert table[row, : len(pages)].tolist() == pages


@pytest.mark.parametrize("prompt_blocks", [2, 500])
def test_a_step_sends_only_the_new_entries(prompt_blocks):
    tables, views = remote((2, 512), 1), [[*range(prompt_blocks)] for _ in range(2)]
    tables.hold([0, 1], views)
    upload_written([tables], CPU)

    tables.hold([0, 1], views)
    assert not tables.outgoing().size

    views[1].append(9)
    tables.hold([0, 1], views)
    assert np.array_equal(tables.outgoing(), [[512 + prompt_blocks], [9]])


def test_a_newcomer_takes_the_row_of_the_run_that_has_been_away_longest():
    rows = TableRows(3)
    first, second, third = rows.of([10, 11, 12])
    rows.of([12, 10])

    assert rows.of([13, 12]) == [second, third]
    assert rows.of([10]) == [first]
