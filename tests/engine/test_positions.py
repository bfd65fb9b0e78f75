from hypothesis import given
from hypothesis import strategies as st

from mmcore.engine.positions import RopePositions
from mmcore.plugin import ImagePlan
from mmcore.step import Chunk, Phase, PlacedImage


def grid_at(start, rows, columns):
    cells = range(rows * columns)
    offsets = [[cell // columns for cell in cells], [cell % columns for cell in cells]]
    plan = ImagePlan(token_ids=[0] * len(cells), pieces=[], rope_offsets=offsets)
    return PlacedImage(b"", start, plan, [])


def placed(images, start, stop):
    chunk = Chunk(0, Phase.PREFILL, start, [0] * (stop - start), [])
    RopePositions(images).place(chunk)
    text = range(start + chunk.shift, stop + chunk.shift)
    return list(zip(*(chunk.coordinates or [text, text]), strict=True))


def test_text_goes_on_from_one_past_an_images_largest_position():
    image = [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (2, 3)]

    assert placed([grid_at(1, 2, 3)], 0, 9) == [(0, 0), *image, (4, 4), (5, 5)]


def test_text_alone_needs_no_coordinates_so_it_can_use_a_graph():
    chunk = Chunk(0, Phase.PREFILL, 7, [0], [])

    RopePositions([grid_at(1, 2, 3), grid_at(8, 1, 1)]).place(chunk)

    assert (chunk.shift, chunk.coordinates) == (-3, ())


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3
    )
)
def test_any_chunk_has_the_positions_of_a_walk_through_the_prompt(layout):
    images, expected = [], []

    def add(offsets):
        base = 1 + max(map(max, expected), default=-1)
        expected.extend((base + down, base + across) for down, across in offsets)

    for text, rows, columns in layout:
        add([(index, index) for index in range(text)])
        images.append(grid_at(len(expected), rows, columns))
        add([(row, column) for row in range(rows) for column in range(columns)])
    add([(0, 0), (1, 1)])

    for stop in range(1, len(expected) + 1):
        for start in range(stop):
            assert placed(images, start, stop) == expected[start:stop]
