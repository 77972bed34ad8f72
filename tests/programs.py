"""Small Programs, written by hand."""

import dataclasses

from inductor_ext.codegen import expr
from inductor_ext.codegen import program as p

ROWS = expr.symbol("rows", positive=True)
POINTERS = (p.Param("x", "ptr", "float32", read_only=True), p.Param("y", "ptr", "float32"))


def kernel(name, params):
    return p.GpuKernel(name, params, device=0, entry=name, binary=b"\x7fELF", threads=128)


KERNELS = {
    "relu": kernel("relu", (*POINTERS, p.Param("count", "i32"))),
    "copy": kernel("copy", (p.Param("target", "ptr"), p.Param("source", "ptr"), p.Param("count", "i64"))),
}


EARLY = dataclasses.replace(kernel("early", (*POINTERS, p.Param("beside", "i32"))), dependent_launch=True)


def matrix(name, rows, whole=False):
    return p.View(name, "float32", (rows, 8), (8, 1), whole=whole)


def relu(source, target, rows):
    return p.Launch(
        "relu", (matrix(source, rows), matrix(target, rows), 8 * rows), (expr.apply("floordiv", rows + 15, 16), 1, 1)
    )


def early(source, target, rows):
    """A launch that can run beside others."""
    return p.Launch("early", (matrix(source, rows), matrix(target, rows), 0), (1, 1, 1))


def mm(source, target, rows):
    args = (matrix(source, rows), matrix("weight", 8), matrix(target, rows))
    return p.Op("aten::mm", "out", args, kind=p.OpKind.LIBRARY, overwrites=(2,))


def program(steps, sizes, outputs, hint=4):
    """`sizes` gives the rows of the input "x" and of each buffer."""
    storages = {
        name: p.Storage(name, p.Origin.INPUT if name == "x" else p.Origin.BUFFER, 0, 32 * rows)
        for name, rows in sizes.items()
    }
    storages["weight"] = p.Storage("weight", p.Origin.INPUT, 0, 256, stable=True)
    prologue = (p.Read(ROWS, p.View("x", whole=True), "size"),)
    views = tuple(matrix(name, sizes[name]) for name in outputs)
    kernels = KERNELS | {step.kernel: EARLY for step in p.walk(steps) if getattr(step, "kernel", None) == "early"}
    return p.Program("test", ("x", "weight"), storages, kernels, (*prologue, *steps), views, {ROWS: hint}, {0: "copy"})


def layer(rows):
    steps = (
        p.Declare("a"),
        mm("x", "a", rows),
        p.Declare("b"),
        relu("a", "b", rows),
        p.Declare("y"),
        relu("b", "y", rows),
    )
    return program(steps, dict.fromkeys("xaby", rows), ["y"])
