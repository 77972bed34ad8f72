"""Chooses a kernel's tile by a cost rule, so that nothing needs timing. Times are microseconds on an H100."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

_LONG = 4.0
_STREAMED = 4 << 20  # elements of weights, whose bandwidth then bounds a product of few rows
_DEEP = 2048  # a product so deep is quickest with one wide program on each processor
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


class _Costs(NamedTuple):
    """The microseconds for each unit of a tile's work, fitted to timed chains of kernels with cold weights."""

    loaded: float  # an element that the busiest processor loads
    all_loaded: float  # an element that any does
    multiplied: float  # a multiplication on the busiest processor
    multiplied_short: float  # the same in a tile of under 64 rows, which has slower instructions
    depth_short: float  # an element of such a tile's depth
    step: float
    first: float  # an element of the first step, whose wait nothing hides
    stored: float
    partial: float  # an element of a split's partial sums
    gathered: float  # an element of a convolution's window
    split: float
    crowded: float  # more programs than processors


_NATIVE = _Costs(4.3e-6, 1.4e-7, 2.4e-7, 5.6e-7, 4.6e-4, 0.069, 6.7e-5, 1e-5, 1.2e-6, 2e-5, 0.11, 0.46)
_THIRDS = _Costs(3.1e-5, 4.2e-7, 6.7e-7, 3.6e-6, 9.8e-4, 0.34, 1.9e-4, 2.1e-4, 3.4e-6, 2e-5, 0.11, 0.24)
_COSTS = {
    "native": _NATIVE,
    "thirds": _THIRDS,
    "tf32": _Costs(*((2 * a + b) / 3 for a, b in zip(_NATIVE, _THIRDS, strict=True))),
}


class Product(NamedTuple):
    """Some number of rows times `weights` matrices of K by N.

    A convolution's K is made of contiguous runs of channels, which a block should not straddle.
    """

    n: int
    k: int
    weights: int
    itemsize: int
    machine: Machine
    precision: str = "native"
    run: int = 0

    def programs(self, m: int, tile: Tile) -> int:
        return ceil_div(m, tile.rows) * ceil_div(self.n, tile.columns) * tile.splits

    def stage_bytes(self, rows: int, columns: int, depth: int) -> int:
        return (rows + self.weights * columns) * depth * self.itemsize

    def cost(self, m: int, tile: Tile, joining: float | None = None) -> float:
        costs, programs, columns = _COSTS[self.precision], self.programs(m, tile), self.weights * tile.columns
        rounds, steps = ceil_div(programs, self.machine.processors), ceil_div(self.k, tile.depth * tile.splits)
        depth, is_short = steps * tile.depth, tile.rows < 64
        loaded = (min(tile.rows, m) + columns) * depth
        each = (
            costs.loaded * loaded
            + (costs.multiplied_short if is_short else costs.multiplied) * tile.rows * columns * depth
            + costs.gathered * tile.rows * depth * (0 < self.run < self.k)
            + costs.stored * tile.rows * columns
        )
        waits = (
            costs.first * (tile.rows + columns) * tile.depth + costs.step * steps + costs.depth_short * depth * is_short
        )
        splitting = (joining or 0) + (costs.split + costs.partial * m * self.n) * tile.splits
        shared = costs.all_loaded * programs * loaded + costs.crowded * (rounds > 1)
        sparse = 1.3 if 3 * programs < self.machine.processors else 1  # the fit flatters so few programs
        return (rounds * each + waits) * sparse + shared + splitting * (tile.splits > 1)

    def stages(self, rows: int, columns: int, depth: int, splits: int = 1) -> int:
        """Leaves room for a second program on the processor."""
        room = min(self.machine.shared_bytes, 100 << 10) // self.stage_bytes(rows, columns, depth)
        return min(6, room, ceil_div(self.k, depth * splits) + 1)


def _candidates(m: int, product: Product, may_split: bool) -> Iterator[Tile]:
    k, run = product.k, product.run
    for rows, columns, depth, splits in itertools.product(
        (16, 32, 64, 128), (16, 32, 64, 128), (32, 64, 128, 256), (1, 2, 3, 4, 6, 8, 9) if may_split else (1,)
    ):
        width, stages = columns * product.weights, product.stages(rows, columns, depth, splits)
        warps = 8 if rows * width > 4096 or rows == 128 else 2 if rows * width == 256 else 4
        has_registers = product.precision != "thirds" or (
            max(depth, width) <= 64 and rows * width * depth <= warps << 15
        )
        has_memory = stages >= min(3, ceil_div(k, depth * splits) + 1)
        fits = rows <= max(16, power_of_two(m)) and rows * width <= 8192 and has_registers and has_memory
        is_even = splits == 1 or (k % (depth * splits) == 0 and (splits <= 4 or columns <= 64))
        if fits and is_even and (run % 32 or run % depth == 0):
            yield Tile(rows, columns, depth, splits, warps, stages)


@functools.lru_cache(maxsize=1024)
def matrix_tile(m: int, product: Product, joining: float | None = None) -> Tile:
    """`joining` is the cost of the kernel that would add up splits of K, or None if K must stay whole."""
    machine = product.machine
    if m >= 128 and product.programs(m, large := large_tile(product)) > 1.5 * machine.processors:
        return large
    is_streamed = m <= 64 and product.n * product.k * product.weights > _STREAMED

    def rank(tile: Tile) -> tuple[float, ...]:
        """Weights that are streamed should all be under way at once, in whole cache lines."""
        rounds = ceil_div(product.programs(m, tile), machine.processors)
        return *((tile.depth * product.itemsize < 128, rounds) if is_streamed else ()), product.cost(m, tile, joining)

    best = min(_candidates(m, product, joining is not None), key=rank)
    if product.precision != "native":
        return best
    if product.programs(m, best) > machine.processors:
        return best._replace(warps=min(best.warps, 4))
    alone = machine.shared_bytes // 2 // product.stage_bytes(*best[:3]) + 1
    is_long = product.cost(m, best, joining) > _LONG and ceil_div(product.k, best.depth * best.splits) >= alone
    # Programs that start early go wherever there is room, two to a processor unless shared memory forbids it.
    return best._replace(stages=alone) if machine.hopper and is_long else best


def large_tile(product: Product) -> Tile:
    """For more rows than the GPU takes at once."""
    column_bytes = product.weights * product.itemsize
    columns = max(16, min(power_of_two(product.n), 256 // column_bytes))
    depth = 64 if product.itemsize == 2 and product.run % 64 == 0 and product.machine.shared_bytes > 96 << 10 else 32
    warps = 8 if columns * column_bytes > 128 else 4
    return Tile(128, columns, depth, 1, warps, min(4, product.stages(128, columns, depth)))


@functools.lru_cache(maxsize=256)
def matrix_ladder(fewest: int, most: int, product: Product) -> Ladder:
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
    ends = [*itertools.accumulate(limits, max)]
    widest = large._replace(columns=2 * large.columns, stages=4)
    is_deep = product.k >= _DEEP and product.n >= widest.columns and product.itemsize == 2 and not product.run
    if top and is_deep and product.machine.hopper:
        ends.append(max([*ends, int(0.9 * product.machine.processors / product.programs(1, widest)) * widest.rows]))
        chosen += (widest,)
    rungs = zip(chosen, (-1, *ends), (*ends, 1 << 31), strict=True)
    return tuple((tile, end) for tile, start, end in rungs if end > start)


def depthwise_tile(width: int, itemsize: int) -> Tile:
    """Its depth is a row of the window. A thread takes 16 bytes of channels, for all the taps of one pixel."""
    taps = power_of_two(width)
    return Tile(min(32, 256 // taps), 64 // itemsize, taps)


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
    large = attention_tile(machine.processors, 64, 64, width, itemsize, machine)._replace(stages=3)
    return (small, machine.processors * 3 // 2), (large, 0)


def gradient_tile(batches: int, places: int, width: int, itemsize: int, machine: Machine) -> Tile:
    """For attention's backward pass. A program owns `rows` queries or keys, and takes the others by `columns`."""
    fills = batches * ceil_div(places, 64) >= machine.processors // 2
    rows, columns = 64 if fills and itemsize == 2 else 32, max(16, min(128 // itemsize, 8192 // (width * itemsize)))
    return Tile(rows, columns, width, 1, 4, 2 if machine.shared_bytes > 128 << 10 else 1)
