"""A packed matrix of any back end survives being written, and is keyed by all that shapes it."""

from dataclasses import dataclass, fields, replace

import pytest
import torch
from torch import Tensor

from mmcore.worker.weight_cache import matrix_file
from mmcore.worker.weight_cache.keys import matrix_digest
from mmcore_kernels import Matrix, StoredMatrix
from mmcore_kernels.interface import SplitMatrix
from mmcore_kernels.stored import MatrixPart, Shard


@dataclass(frozen=True)
class OwnMatrix(Matrix):
    extra: object


def own(extra):
    return OwnMatrix(torch.arange(15, dtype=torch.uint8).view(3, 5), None, 5, 3, False, extra)


def written(matrix):
    return torch.frombuffer(bytearray().join(matrix_file.encode(matrix, "a")), dtype=torch.uint8)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, Matrix):
        for field in fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, Tensor):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours.float(), theirs.float())
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    "extra",
    [
        ("table", 0.1, -3, True, None),
        torch.arange(12.0).view(3, 4).to(torch.float8_e4m3fn).T,
        torch.arange(40.0).bfloat16().view(4, 10)[1:, 3:7],
        torch.tensor(2.5).expand(4, 2),
        torch.tensor(7),
        torch.empty(0, 3),
    ],
    ids=["plain values", "transposed", "a view", "expanded", "a scalar", "empty"],
)
def test_it_comes_back_as_it_was(extra):
    matrix = SplitMatrix(torch.empty(0), None, 5, 6, False, (own(extra), own(extra)))
    contents = written(matrix)

    matrix_file.check(contents, "a")
    read = matrix_file.decode(contents, torch.device("cpu"))

    assert_same(read, matrix)
    assert (read.pieces[1].data.data_ptr() - contents.data_ptr()) % 64 == 0


def test_on_another_device_a_tensor_that_was_on_the_host_is_a_copy_there():
    contents = written(own(None))

    read = matrix_file.decode(contents, torch.device("meta"))
    contents.zero_()

    assert_same(read, own(None))


def test_every_changed_byte_and_every_cut_is_noticed():
    contents = written(own(None))

    for place in range(len(contents)):
        changed = contents.clone()
        changed[place] ^= 1
        for damaged in (changed, contents[:place]):
            with pytest.raises(matrix_file.DamagedError):
                matrix_file.check(damaged, "a")


def test_an_object_that_would_need_pickling_is_not_written():
    with pytest.raises(matrix_file.UnsupportedError):
        matrix_file.encode(own(object()), "a")


def test_whatever_changes_a_matrix_changes_its_key():
    def stored(layer="a", rows=range(4), columns=range(8), dtype=torch.bfloat16):
        return StoredMatrix((MatrixPart(Shard(layer, (8, 8), rows, columns), None),), dtype)

    def keys():
        weights = [
            *(stored(), stored("b"), stored(rows=range(4, 8)), stored(columns=range(4))),
            *(stored(dtype=torch.float32), stored().pad_rows(6)),
            *(stored().permute_rows(torch.tensor(o)) for o in ([1, 0, 2, 3], [0, 1, 3, 2])),
            *(replace(stored(), importance=torch.full((8,), x)) for x in (1.0, 2.0)),
            *(StoredMatrix.stack([*map(stored, names)]) for names in ("ab", "ba")),
            *(StoredMatrix.of_tensor(torch.full((4, 8), x), torch.bfloat16) for x in (1.0, 2.0)),
        ]
        options = [(None, False, "int4"), (None, True, "int4"), (None, False, "int8_fine")]
        options += [(torch.full((4,), x), False, "int4") for x in (1.0, 2.0)]
        return [matrix_digest(weight, *own) for weight in weights for own in options]

    assert keys() == keys() and len(set(keys())) == 14 * 5
