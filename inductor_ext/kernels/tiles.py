"""Chooses a kernel's tile by a cost rule, so that nothing needs timing. Times are microseconds on an H100."""

import functools
import itertools
from typing import NamedTuple

_LONG = 2.0
_FIXED = 2.0  # what any kernel takes
_RUNG = 0.04  # the share of the time that one more tile must save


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


Ladder = tuple[tuple[Tile, int], ...]  # tiles of growing height, each with the most work it takes; the last takes any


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


class Product(NamedTuple):
    """Some number of rows times `weights` matrices of K by N.

    A convolution's K is made of contiguous runs of channels, which a block should not straddle.
    """

    n: int
    k: int
    weights: int
    itemsize: int
    machine: Machine
    run: int = 0

    def programs(self, m: int, tile: Tile) -> int:
        return ceil_div(m, tile.rows) * ceil_div(self.n, tile.columns) * tile.splits

    def stage_bytes(self, rows: int, columns: int, depth: int) -> int:
        return (rows + self.weights * columns) * depth * self.itemsize

    def cost(self, m: int, tile: Tile, joining: float | None = None) -> float:
        n, k, weights, itemsize, machine, _ = self
        programs = self.programs(m, tile)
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

    def stages(self, rows: int, columns: int, depth: int, splits: int = 1) -> int:
        """Leaves room for a second program on the processor."""
        room = min(self.machine.shared_bytes, 100 << 10) // self.stage_bytes(rows, columns, depth)
        return min(6, room, ceil_div(self.k, depth * splits) + 1)


@functools.lru_cache(maxsize=1024)
def matrix_tile(m: int, product: Product, joining: float | None = None) -> Tile:
    """`joining` is the cost of the kernel that would add up splits of K, or None if K must stay whole."""
    _, k, weights, _, machine, run = product
    tiles = []
    for rows, columns, depth, splits in itertools.product(
        (16, 32, 64, 128), (16, 32, 64, 128), (32, 64, 128, 256), (1,) if joining is None else (1, 2, 3, 4, 6, 8)
    ):
        stages = product.stages(rows, columns, depth, splits)
        fits = (
            rows <= max(16, power_of_two(m))
            and rows * columns * weights <= 8192
            and stages >= min(3, ceil_div(k, depth * splits) + 1)
        )
        if fits and (splits == 1 or k % (depth * splits) == 0) and (run % 32 or run % depth == 0):
            tiles.append(Tile(rows, columns, depth, splits, 8 if rows * columns * weights > 4096 else 4, stages))
    best = min(tiles, key=lambda tile: product.cost(m, tile, joining))
    alone = machine.shared_bytes // 2 // product.stage_bytes(*best[:3]) + 1
    is_long = product.cost(m, best, joining) > _LONG and ceil_div(k, best.depth * best.splits) >= alone
    if machine.hopper and is_long and product.programs(m, best) <= machine.processors:
        # Programs that start early go wherever there is room, two to a processor unless shared memory forbids it.
        return best._replace(stages=alone)
    return best


def large_tile(product: Product) -> Tile:
    """For more rows than the GPU takes at once."""
    columns = max(16, min(power_of_two(product.n), 256 // (product.weights * product.itemsize)))
    depth = 64 if product.itemsize == 2 and product.run % 64 == 0 and product.machine.shared_bytes > 96 << 10 else 32
    return Tile(128, columns, depth, 1, 8 if product.itemsize > 2 else 4, min(4, product.stages(128, columns, depth)))


@functools.lru_cache(maxsize=256)
def matrix_ladder(fewest: int, most: float, product: Product) -> Ladder:
    """The few tiles that best serve any number of rows between these. Each costs a compile."""
    large = large_tile(product)
    full = ceil_div(2 * product.machine.processors, product.programs(1, large)) * large.rows
    sizes = [m for step in range(20) if (m := max(fewest, 16) << step) < min(2 * most, full)] or [fewest]

    def loss(ladder: tuple[Tile, ...]) -> float:
        times = (min(product.cost(m, tile) for tile in ladder) + _FIXED for m in sizes)
        return sum(time / each for time, each in zip(times, ideal, strict=True)) / len(sizes) + _RUNG * len(ladder)

    best = [matrix_tile(m, product) for m in sizes]
    ideal = [product.cost(m, tile) + _FIXED for m, tile in zip(sizes, best, strict=True)]
    top = (large,) * (most >= full)
    options = sorted({tile[:3]: tile for tile in best if (tile,) != top}.values(), key=lambda x: (x.rows, x.columns))
    ladders = ((*each, *top) for count in range(not top, 4) for each in itertools.combinations(options, count))
    chosen = min(ladders, key=loss)
    rows = range(16, full + 16, 16)
    limits = (
        max((m for m in rows if product.cost(m, lower) <= product.cost(m, upper)), default=0)
        for lower, upper in itertools.pairwise(chosen)
    )
    return tuple(zip(chosen, (*itertools.accumulate(limits, max), 0), strict=True))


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


def attention_ladder(keys: int, width: int, itemsize: int, machine: Machine) -> Ladder:
    """For any number of queries. The work is counted in programs of the first tile."""
    small = attention_tile(1, 1, keys, width, itemsize, machine)._replace(splits=1, stages=2)
    large = attention_tile(machine.processors, 64, 64, width, itemsize, machine)._replace(stages=2)
    return (small, 2 * machine.processors), (large, 0)
