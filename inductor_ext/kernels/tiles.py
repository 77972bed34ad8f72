"""Chooses a kernel's tile by a cost rule, so that nothing needs timing. Times are microseconds on an H100."""

import functools
import itertools
from typing import NamedTuple

_LONG = 2.0


class Machine(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may use
    hopper: bool


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int = 1
    warps: int = 4
    stages: int = 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def vector_tile(n: int, k: int, weights: int, itemsize: int, machine: Machine) -> Tile:
    """A program holds whole rows of its `weights` weights in registers."""
    depth = power_of_two(k)
    budget = 32768 // (itemsize * weights * depth)
    columns = max(1, min(budget, 64, power_of_two(n // (2 * machine.processors)) // 2))
    return Tile(1, columns, depth, warps=min(16, max(4, columns * depth * weights * itemsize // 8192)))


@functools.lru_cache(maxsize=1024)
def matrix_tile(
    m: int, n: int, k: int, weights: int, itemsize: int, machine: Machine, *, joining: float | None, run: int = 0
) -> Tile:
    """`joining` is the cost of the kernel that would add up splits of K, or None if K must stay whole.

    A convolution's K is made of contiguous runs of channels, which a block should not straddle.
    """

    def count(tile: Tile) -> int:
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * tile.splits

    def stage_bytes(rows: int, columns: int, depth: int) -> int:
        return (rows + weights * columns) * depth * itemsize

    def cost(tile: Tile) -> float:
        programs = count(tile)
        depth = ceil_div(k, tile.depth * tile.splits) * tile.depth
        loaded = (min(tile.rows, m) + weights * tile.columns) * depth * itemsize
        multiplied = tile.rows * tile.columns * weights * depth * itemsize / (14e6 if tile.rows >= 64 else 5e6)
        stored = tile.rows * tile.columns * (2 if tile.splits > 1 else 1) / 20e3
        time = (
            ceil_div(programs, machine.processors) * (loaded / 210e3 + multiplied + stored) + programs * loaded / 35e6
        )
        time += 0.004 * depth / tile.depth
        if tile.rows * tile.columns > 4096:  # two smaller programs on a processor hide each other's waits
            time *= 1.15
        return time + (tile.splits > 1) * ((joining or 0) + tile.splits * m * n * 4 / 5e6)

    tiles = []
    for rows, columns, depth, splits in itertools.product(
        (16, 32, 64, 128), (16, 32, 64, 128), (32, 64, 128, 256), (1, 2, 3, 4, 6, 8)
    ):
        stage = stage_bytes(rows, columns, depth)
        stages = min(6, min(machine.shared_bytes, 100 << 10) // stage, ceil_div(k, depth * splits) + 1)
        fits = (
            rows <= max(16, power_of_two(m))
            and rows * columns * weights <= 8192
            and stages >= min(3, ceil_div(k, depth * splits) + 1)
        )
        whole = splits == 1 or (joining is not None and k % (depth * splits) == 0)
        if fits and whole and (run % 32 or run % depth == 0):
            tiles.append(Tile(rows, columns, depth, splits, 8 if rows * columns * weights > 4096 else 4, stages))
    best = min(tiles, key=cost)
    alone = machine.shared_bytes // 2 // stage_bytes(*best[:3]) + 1
    is_long = cost(best) > _LONG and ceil_div(k, best.depth * best.splits) >= alone
    if machine.hopper and is_long and count(best) <= machine.processors:
        # Programs that start early go wherever there is room, two to a processor unless shared memory forbids it.
        return best._replace(stages=alone)
    return best


def attention_tile(batches: int, rows: int, keys: int, width: int, itemsize: int, machine: Machine) -> Tile:
    """`batches` counts key heads, `rows` the queries of all heads that share one."""
    block_rows = 16
    while block_rows < 64 and batches * ceil_div(rows, 2 * block_rows) >= machine.processors * 0.5:
        block_rows *= 2
    block_bytes = min(16384, power_of_two(machine.shared_bytes // 12))
    block_keys = max(16, min(power_of_two(keys), 128, block_bytes // (width * itemsize)))
    if block_keys < keys <= 2 * block_keys and block_rows <= 32:  # one wide step is quicker than two
        block_keys *= 2
    programs = batches * ceil_div(rows, block_rows)
    blocks = ceil_div(keys, block_keys)
    splits = min(blocks, machine.processors // programs, 32) if blocks > 3 else 1
    splits = ceil_div(blocks, ceil_div(blocks, max(splits, 1)))
    return Tile(block_rows, block_keys, width, splits, 4, min(2, ceil_div(blocks, splits)))
