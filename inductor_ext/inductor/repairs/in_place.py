"""Makes Inductor read a buffer's old values before it writes the new ones."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.dependencies import MemoryDep, extract_read_writes
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_leaves


def _readers_first(create: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor computes the pending readers of an op's mutated argument only after it has scheduled the op."""

    def repaired(cls: type, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kernel, torch._ops.OpOverload) and kernel._schema.is_mutable:
            for formal, value in torch._library.utils.zip_schema(kernel._schema, args, kwargs):
                if formal.alias_info and formal.alias_info.is_write:
                    for each in tree_leaves(value):
                        if isinstance(each, ir.IRNode) and (name := each.maybe_get_name()):
                            V.graph.mark_buffer_mutated(name)
        return create(cls, kernel, *args, **kwargs)

    return repaired


def _is_same_element(read: Any, write: Any) -> bool:
    if not (isinstance(read, MemoryDep) and isinstance(write, MemoryDep)) or read.is_indirect():
        return False
    return any(
        (a.index, a.size) == (b.index, b.size) for a, b in ((read, write), (read.normalize(), write.normalize()))
    )


def _reads_only_its_place(made: Any, x: ir.TensorBox) -> bool:
    with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        reads = [each for each in made.get_read_writes().reads if each.name == x.get_name()]
        own = extract_read_writes(x.make_loader(), x.get_size()).reads
    return all(_is_same_element(each, *own) for each in reads)


def _foreach(functional: Any) -> Callable[..., Any]:
    """Inductor stores each result straight into its tensor, whatever else has yet to read that."""

    def repaired(tensors: list[ir.TensorBox], *args: Any, **kwargs: Any) -> list[Any]:
        first = len(V.graph.operations)
        results = lowering.lowerings[functional](tensors, *args, **kwargs)
        for x, result in zip(tensors, results, strict=True):
            result.realize()
            x.realize()
        for x in tensors:
            V.graph.mark_buffer_mutated(x.get_name())
        readers = collections.defaultdict(list)
        for each in V.graph.operations[first:]:
            for name in each.get_read_names():
                readers[name].append(each)
        direct = [
            all(
                each.get_name() == result.get_name() and _reads_only_its_place(each, x)
                for each in readers[x.get_name()]
            )
            for x, result in zip(tensors, results, strict=True)
        ]
        return list(map(lowering.mutate_to, tensors, results, direct))

    return repaired


def foreach_lowerings() -> dict[Any, Callable[..., Any]]:
    return {op: _foreach(functional) for functional, op in lowering.inplaceable_foreach_ops.items()}


def _in_order(mutate_to: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases point a tensor at its new value, and so redirect an earlier scatter into it as well."""

    def repaired(changed: Any, value: Any, unsafe_alias: bool = False, **kwargs: Any) -> Any:
        storage = changed.data if isinstance(changed, ir.TensorBox) else changed
        if not isinstance(getattr(value, "data", value), ir.StorageBox) and storage.maybe_get_name():
            V.graph.mark_buffer_mutated(storage.get_name())  # or a view of a pending result would be computed in place
        buffer = storage.data if isinstance(storage, ir.StorageBox) else None
        if isinstance(buffer, ir.Buffer) and buffer.get_name() in V.graph.mutated_buffers:
            ir.MutationLayoutSHOULDREMOVE.realize_into(value, storage, unsafe_alias=unsafe_alias)
            return changed
        return mutate_to(changed, value, unsafe_alias, **kwargs)

    return repaired


def indices_first(put: Callable[..., Any]) -> Callable[..., Any]:
    """Indices that are computed from the tensor itself would be computed while it changes."""

    def repaired(x: ir.TensorBox, indices: Any, *args: Any, **kwargs: Any) -> Any:
        for each in indices:
            if each is not None and ir.try_get_name(x) in each.get_read_names():
                each.realize()
        return put(x, indices, *args, **kwargs)

    return repaired


def _keeping_its_turn(recompute: Callable[..., None]) -> Callable[..., None]:
    """When older releases reshape a node's loops, they forget whose reads it has to wait for."""

    def repaired(node: Any, *args: Any, **kwargs: Any) -> None:
        waits = OrderedSet(each for each in node.read_writes.reads if not isinstance(each, MemoryDep))
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(waits).rename(node.mutation_renames))

    return repaired


def _lanes(node: Any) -> list[Any]:
    """The parts of a foreach kernel run side by side."""
    return node.snodes if node.is_foreach() else [node]


def _accesses(node: Any, kind: str) -> Iterator[tuple[Any, Any, Any]]:
    for lane in _lanes(node):
        for part in lane.get_nodes():
            yield from ((lane, part, each) for each in getattr(part.read_writes, kind) if isinstance(each, MemoryDep))


def _races(scheduler: Any, first: Any, second: Any) -> bool:
    """Whether one kernel for both would read an element that another of its threads may have overwritten."""
    real = scheduler.mutation_real_name
    writes = {real[each[2].name]: each for each in _accesses(second, "writes") if each[2].name in real}
    for reader, _, read in _accesses(first, "reads") if writes else ():
        if found := writes.get(real.get(read.name, read.name)):
            lane, writer, write = found
            is_one_lane = (reader, lane) == (first, second) or reader.get_buffer_names() & lane.used_buffer_names()
            is_once = write.get_numel() == sympy.prod(writer.get_ranges()[0])
            if not (is_one_lane and is_once and _is_same_element(read, write)):
                return True
    return False


def _without_races(can_fuse: Callable[..., bool]) -> Callable[..., bool]:
    """Inductor asks before it reorders the loops, and older releases do not know a buffer by each of its names."""

    def repaired(scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        return can_fuse(scheduler, first, second, *args, **kwargs) and not _races(scheduler, first, second)

    return repaired


@contextlib.contextmanager
def ordered() -> Iterator[None]:
    recompute = _keeping_its_turn(SchedulerNode.recompute_size_and_body)
    with (
        mock.patch.object(SchedulerNode, "recompute_size_and_body", recompute),
        mock.patch.object(ir.FallbackKernel, "create", classmethod(_readers_first(ir.FallbackKernel.create.__func__))),
        mock.patch.object(lowering, "mutate_to", _in_order(lowering.mutate_to)),
        mock.patch.object(Scheduler, "can_fuse", _without_races(Scheduler.can_fuse)),
    ):
        yield
