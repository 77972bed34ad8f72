"""The values that a loop has carried in each round, which its backward pass needs."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from ...codegen import expr
from ...codegen import program as p
from ..scope import Scope, exact

aten = torch.ops.aten


class History:
    """A stack for each value, which doubles when it is full. After no rounds it holds the value that went in."""

    def __init__(self, scope: Scope, call: Callable[..., None], starts: Sequence[p.View]) -> None:
        self.scope, self.builder, self.call, self.starts = scope, scope.builder, call, starts
        self.rounds, self.room = (self.builder.symbol(name, 1) for name in ("rounds", "room"))
        scope.emit(p.Let(self.rounds, 0), p.Let(self.room, 1))
        self.storages = []
        for start in starts:
            self.storages.append(
                self.builder.storage("stack", p.Origin.RESULT, self.builder.storages[start.storage].device)
            )
            settings = {"memory_format": torch.contiguous_format}
            call(aten.clone.default, [exact(start)], settings, [p.Result(self.storages[-1])])

    def _rows(self, count: expr.Expr, first: expr.Expr = 0) -> list[p.View]:
        views = []
        for storage, start in zip(self.storages, self.starts, strict=True):
            strides = tuple(expr.simplest(math.prod(start.sizes[dim:])) for dim in range(len(start.sizes) + 1))
            row = p.View(storage, start.dtype, start.sizes, strides[1:])
            offset = expr.simplest(first * row.nbytes)
            views.append(dataclasses.replace(row, sizes=(count, *row.sizes), strides=strides, offset=offset))
        return views

    def append(self, values: Sequence[p.View]) -> None:
        steps = self.builder.steps
        known = len(steps)
        for stack in self._rows(self.room):
            self.call(aten.cat.default, [[stack, stack], 0], results=[p.Result(stack.storage)])
        steps[known:] = [
            p.Branch(expr.apply("eq", self.rounds, self.room), ((), (*steps[known:], p.Let(self.room, 2 * self.room))))
        ]
        for row, value in zip(self._rows(1, self.rounds), values, strict=True):
            self.call(aten.copy_.default, [row, exact(value)])
        self.scope.emit(p.Let(self.rounds, self.rounds + 1))

    def stacks(self) -> list[str]:
        self.scope.emit(p.Bind(tuple(self.storages), tuple(self._rows(expr.apply("max", self.rounds, 1)))))
        return self.storages
