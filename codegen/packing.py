"""Gives buffers their offsets in an arena. Two may share bytes if they are never alive together."""

from collections import defaultdict
from collections.abc import Mapping

from .expr import Expr, maximum, round_up, symbols_of
from .lifetimes import Lifetime

ALIGNMENT = 256  # cuBLAS and cuDNN choose slower kernels below this

Buffers = Mapping[str, tuple[Expr, Lifetime]]  # their bytes and lives, the largest first


def packed(buffers: Buffers) -> tuple[dict[str, Expr], Expr]:
    """Each buffer's offset, and the arena's size."""
    return (_in_cells if symbols_of(nbytes for nbytes, _ in buffers.values()) else _in_gaps)(buffers)


def _bits(life: Lifetime) -> int:
    """One for each step."""
    return (2 << life.last) - (1 << life.first)


def _in_gaps(buffers: Buffers) -> tuple[dict[str, Expr], Expr]:
    offsets: dict[str, Expr] = {}
    busy: dict[tuple[int, int], int] = defaultdict(int)  # for each range of bytes
    for name, (nbytes, life) in buffers.items():
        size, steps, start = int(round_up(nbytes, ALIGNMENT)), _bits(life), 0
        for low, high in sorted(span for span, taken in busy.items() if taken & steps):
            if start + size <= low:
                break
            start = max(start, high)
        offsets[name] = start
        busy[start, start + size] |= steps
    return offsets, max((high for _, high in busy), default=0)


def _in_cells(buffers: Buffers) -> tuple[dict[str, Expr], Expr]:
    """Sizes that vary cannot be compared, so a cell holds one buffer at a time."""
    cells: list[list[str]] = []
    busy: list[int] = []
    for name, (_, life) in buffers.items():
        steps = _bits(life)
        index = next((index for index, taken in enumerate(busy) if not taken & steps), len(cells))
        if index == len(cells):
            cells.append([])
            busy.append(0)
        cells[index].append(name)
        busy[index] |= steps
    offsets: dict[str, Expr] = {}
    end: Expr = 0
    for cell in cells:
        offsets.update(dict.fromkeys(cell, end))
        end += round_up(maximum(buffers[each][0] for each in cell), ALIGNMENT)
    return offsets, end
