"""The Program: what one compiled graph does on a call, as frozen records."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy

from .dtypes import DTYPES
from .expr import Expr, Values, evaluate, span, symbols_of

# A device is a GPU's index, or one of these.
CPU = -1
PINNED = -2
META = -3


class Origin(enum.Enum):
    INPUT = "input"  # the caller's, or a constant
    BUFFER = "buffer"  # placed by the planner
    RESULT = "result"  # made by the step that binds it


@dataclass(frozen=True)
class Storage:
    name: str
    origin: Origin
    device: int = CPU
    nbytes: Expr = 0
    stable: bool = False  # a parameter or constant: it outlives the call, and seldom moves


@dataclass(frozen=True)
class View:
    storage: str
    dtype: str = "int64"
    sizes: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] = ()
    offset: Expr = 0  # in bytes
    whole: bool = False  # the input or result itself, which may be a number or a tensor with no strides

    @property
    def nbytes(self) -> Expr:
        return span(self.sizes, self.strides) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Param:
    """`type` is "ptr", "tensormap" or one of SCALAR_TYPES."""

    name: str
    type: str
    dtype: str | None = None  # what a pointer points to
    read_only: bool = False


SCALAR_TYPES = ("i1", "i8", "i16", "i32", "i64", "u1", "u8", "u16", "u32", "u64", "fp32", "fp64")


@dataclass(frozen=True)
class GpuKernel:
    name: str
    params: tuple[Param, ...]
    device: int
    entry: str
    binary: bytes
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    dependent_launch: bool = False
    prefers_shared: bool = False  # to L1 cache, of the memory that can be either


@dataclass(frozen=True)
class CpuKernel:
    name: str
    params: tuple[Param, ...]
    entry: str
    source: str  # defines the entry, as a C function


Kernel = GpuKernel | CpuKernel


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded on the host from the view's current address."""

    view: View
    box: tuple[int, ...]
    element_type: int
    swizzle: int


@dataclass(frozen=True)
class Literal:
    """A value whose type must be spelled out. `kind` is a Tag of `wrappers/include/ix/program.h`, in snake case."""

    kind: str
    value: Any


@dataclass(frozen=True)
class Declare:
    """Starts a buffer's life, with undefined contents."""

    storage: str


@dataclass(frozen=True)
class Read:
    """Defines a symbol as a tensor's "size", "stride", "offset" or one "item". A number is its own item."""

    symbol: sympy.Symbol
    source: View
    what: str
    dim: int = 0


@dataclass(frozen=True)
class Let:
    symbol: sympy.Symbol
    value: Expr


@dataclass(frozen=True)
class Check:
    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()  # integers, for the last "{}" of the message


@dataclass(frozen=True)
class Expect:
    """Makes an input or result fit the layout that later steps assume.

    Another size, dtype or device is an error. Other strides, or a missed alignment, cost a copy.
    """

    view: View
    label: str
    aligned: bool = False
    write_back: bool = False


@dataclass(frozen=True)
class Launch:
    kernel: str
    args: tuple[Any, ...]  # View, TensorMap or Expr; a null pointer is None
    grid: tuple[Expr, ...] = ()  # empty for a CPU kernel


@dataclass(frozen=True)
class Result:
    storage: str
    index: int = 0
    item: int = -1  # the position inside a returned list


class OpKind(enum.Enum):
    LIBRARY = "library"  # keeps no operand, returns no alias, never waits for the GPU: safe to record
    NATIVE = "native"
    PYTHON = "python"


@dataclass(frozen=True)
class Op:
    """A dispatcher call, with every argument of the schema in order."""

    name: str
    overload: str
    args: tuple[Any, ...]  # None, View, str, Expr, Literal or a tuple of them
    results: tuple[Result, ...] = ()
    kind: OpKind = OpKind.NATIVE
    overwrites: tuple[int, ...] = ()  # the arguments that a library op fills without reading


@dataclass(frozen=True)
class Bind:
    """Points results at views or numbers, all at once. This is how values leave a branch or go round a loop."""

    storages: tuple[str, ...]
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Branch:
    selector: Expr  # the last body is the default
    bodies: tuple[tuple["Step", ...], ...]


@dataclass(frozen=True)
class Loop:
    test: tuple["Step", ...]
    condition: Expr
    body: tuple["Step", ...]


@dataclass(frozen=True)
class Abreast:
    """Launches that may run at the same time. To the planner they are one step."""

    steps: tuple["Step", ...]


@dataclass(frozen=True)
class Region:
    """Steps that are recorded once and then replayed. Made by the planner."""

    steps: tuple["Step", ...]


@dataclass(frozen=True)
class Allocate:
    """Takes a block from the host's allocator. Made by the planner."""

    block: str


@dataclass(frozen=True)
class Release:
    """Drops the call's hold on a block, an input or a result. Made by the planner."""

    block: str


Step = (
    Declare | Read | Let | Check | Expect | Launch | Op | Bind | Branch | Loop | Abreast | Region | Allocate | Release
)


@dataclass(frozen=True)
class Program:
    name: str
    inputs: tuple[str, ...]  # storages, in calling order
    storages: Mapping[str, Storage]
    kernels: Mapping[str, Kernel]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]  # None, View, Expr or Literal
    hints: Values = dataclasses.field(default_factory=dict)  # a typical value for each symbol
    copy_kernels: Mapping[int, str] = dataclasses.field(default_factory=dict)  # by device; see `regions.copy`

    @property
    def trains(self) -> bool:
        return self.name in ("forward", "backward")

    @property
    def gpus(self) -> list[int]:
        return sorted({storage.device for storage in self.storages.values() if storage.device >= 0})

    @property
    def gpu_kernels(self) -> list[GpuKernel]:
        return [kernel for kernel in self.kernels.values() if isinstance(kernel, GpuKernel)]

    @property
    def cpu_kernels(self) -> list[CpuKernel]:
        return [kernel for kernel in self.kernels.values() if isinstance(kernel, CpuKernel)]


def bodies(step: Step) -> tuple[tuple[Step, ...], ...]:
    match step:
        case Branch():
            return step.bodies
        case Loop():
            return step.test, step.body
        case Abreast() | Region():
            return (step.steps,)
    return ()


def map_bodies(step: Step, change: Callable[[tuple[Step, ...]], tuple[Step, ...]]) -> Step:
    match step:
        case Branch():
            return Branch(step.selector, tuple(map(change, step.bodies)))
        case Loop():
            return Loop(change(step.test), step.condition, change(step.body))
        case Abreast() | Region():
            return type(step)(change(step.steps))
    return step


def walk(steps: tuple[Step, ...], values: Values | None = None) -> Iterator[Step]:
    """Every step, nested ones included. Given `values` for the sizes, only what they choose from among launches."""
    for step in steps:
        yield step
        inside = bodies(step)
        if values is not None and isinstance(step, Branch) and only_launches(step):
            inside = (inside[min(evaluate(step.selector, values), len(inside) - 1)],)
        for body in inside:
            yield from walk(body, values)


def only_launches(step: Step) -> bool:
    """Whether a step is GPU launches alone: one, several abreast, or a choice by size."""
    if isinstance(step, Abreast | Branch):
        return all(body and all(map(only_launches, body)) for body in bodies(step))
    return isinstance(step, Launch) and bool(step.grid)


def _leaves(value: Any, found: list[Any]) -> list[Any]:
    """The views and sympy expressions."""
    for each in value if isinstance(value, tuple) else vars(value).values():
        kind = type(each)
        if kind is View:
            found.append(each)
        elif kind is tuple or hasattr(kind, "__dataclass_fields__"):
            _leaves(each, found)
        elif kind not in (int, str) and isinstance(each, sympy.Basic):
            found.append(each)
    return found


def views_in(value: Any) -> list[View]:
    return [leaf for leaf in _leaves((value,), []) if type(leaf) is View]


def symbols_in(value: Any) -> set[sympy.Symbol]:
    parts = (
        (*leaf.sizes, *leaf.strides, leaf.offset) if type(leaf) is View else (leaf,) for leaf in _leaves((value,), [])
    )
    return symbols_of(part for each in parts for part in each if type(part) is not int)


def bound_by(step: Step) -> tuple[str, ...]:
    """The results that a step itself defines."""
    if isinstance(step, Op):
        return tuple(result.storage for result in step.results)
    return step.storages if isinstance(step, Bind) else ()


def touched_by(step: Step) -> list[str]:
    """The storages that a step uses or binds, nested steps included."""
    names = [view.storage for view in views_in(step)]
    return list(dict.fromkeys(names + [name for each in walk((step,)) for name in bound_by(each)]))


T = TypeVar("T")


def map_views(value: T, change: Callable[[View], View]) -> T:
    def visit(each: Any) -> Any:
        if isinstance(each, View):
            return change(each)
        if isinstance(each, tuple):
            return tuple(map(visit, each))
        if dataclasses.is_dataclass(each):
            return type(each)(*map(visit, vars(each).values()))  # type: ignore[misc]
        return each

    return visit(value)
