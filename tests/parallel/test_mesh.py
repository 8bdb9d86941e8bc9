"""Ranks on the mesh, and tensors spread over them."""

import numpy as np
import pytest

from pipesim.numerics.dtensor import TensorLayout
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import PARTIAL, Shard

WHOLE = np.arange(48.0).reshape(12, 4)


def test_ranks_are_numbered_as_in_megatron():
    mesh = Mesh(tp=2, dp=2, pp=2)
    assert mesh.groups("tp") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert mesh.groups("dp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert mesh.groups("pp") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert mesh.groups("tp", "dp") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [*map(mesh.replica_of, range(8))] == [0, 0, 1, 1] * 2


def test_an_unknown_axis_is_an_error():
    with pytest.raises(ValueError, match="no axis zp"):
        Mesh(zp=2)
    with pytest.raises(KeyError):
        Mesh().groups("zp")


@pytest.mark.parametrize(
    ("placement", "rows"),
    [
        (Shard(0), [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]),
        (Shard(0, heads=(8, 2, 2)), [[0, 1, 8, 10], [2, 3, 8, 10], [4, 5, 9, 11], [6, 7, 9, 11]]),
        (Shard(0, multiple=5), [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11, -1, -1, -1], [-1] * 5]),
    ],
)
def test_each_rank_has_its_rows_and_they_make_the_whole(placement, rows):
    layout = TensorLayout(Mesh(tp=4, dp=3), {"tp": placement}, WHOLE.shape)
    with_padding = np.vstack([WHOLE, np.zeros(4)])
    for rank in range(12):
        assert np.array_equal(layout.local(WHOLE, rank), with_padding[rows[rank % 4]])
    under_zero = layout.placed(Shard(0), "dp")
    copies = under_zero.full([under_zero.local(WHOLE, rank) for rank in range(12)])
    assert len(copies) == placement.copies(4)
    assert all(np.array_equal(each, WHOLE) for each in copies)


def test_a_reduce_scatter_sums_within_each_group_only():
    partial = TensorLayout(Mesh(tp=2, dp=2), {"dp": PARTIAL}, WHOLE.shape)
    parts = [WHOLE * factor for factor in (1, 10, 100, 1000)]
    found = partial.redistributed(parts, "dp", partial.placed(Shard(0), "dp"))
    wanted = [101 * WHOLE[:6], 1010 * WHOLE[:6], 101 * WHOLE[6:], 1010 * WHOLE[6:]]
    assert np.array_equal(found, wanted)
