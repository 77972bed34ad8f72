"""The tile rule gives blocks that Triton can compile, whatever the GPU."""

import itertools

import pytest

from inductor_ext.kernels import tiles


@pytest.mark.parametrize("machine", [(132, 227 << 10, True), (82, 99 << 10, False), (304, 64 << 10, False)])
def test_blocks_are_powers_of_two(machine):
    machine = tiles.Machine(*machine)
    for m, n, k, itemsize in itertools.product((1, 19, 197), (8, 150, 3072), (16, 32, 256), (2, 4)):
        product = tiles.matrix_tile(m, tiles.Product(n, k, 1, itemsize, machine), 0.0)
        others = tiles.vector_tile(n, k, 1, itemsize, machine), tiles.attention_tile(4, m, n, k, itemsize, machine)
        for tile in (product, *others):
            assert all(size.bit_count() == 1 for size in (*tile[:3], tile.warps)), tile
        assert product.stages * (product.rows + product.columns) * product.depth * itemsize <= machine.shared_bytes


@pytest.mark.parametrize("machine", [(132, 227 << 10, True), (82, 99 << 10, False), (304, 64 << 10, False)])
@pytest.mark.parametrize(("itemsize", "precision"), [(2, "native"), (4, "thirds")])
def test_a_ladder_rises_and_fits(machine, itemsize, precision):
    machine = tiles.Machine(*machine)
    for (fewest, most), n, k, weights in itertools.product(
        ((1, 8), (2, 2**31), (6272, 2**31)), (8, 3072), (24, 4096), (1, 2)
    ):
        product = tiles.Product(n, k, weights, itemsize, machine, precision)
        rungs, limits = zip(*tiles.matrix_ladder(fewest, most, product), strict=True)
        assert len(rungs) <= 5 and list(limits) == sorted(set(limits))
        for tile in rungs:
            assert tile.rows % rungs[0].rows == 0 and tile.splits == 1
            assert 0 < tile.stages * product.stage_bytes(*tile[:3]) <= machine.shared_bytes
