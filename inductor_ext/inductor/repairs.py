"""Corrections to Inductor's lowering, where it would give wrong numbers. They last for one compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import effects
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


def _readers_first(create: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor computes the pending readers of an op's mutated argument only after it has scheduled the op."""

    def repaired(cls: type, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kernel, torch._ops.OpOverload) and kernel._schema.is_mutable:
            for formal, value in torch._library.utils.zip_schema(kernel._schema, args, kwargs):
                if formal.alias_info and formal.alias_info.is_write:
                    for each in torch.utils._pytree.tree_leaves(value):
                        if isinstance(each, ir.IRNode) and (name := each.maybe_get_name()):
                            V.graph.mark_buffer_mutated(name)
        return create(cls, kernel, *args, **kwargs)

    return repaired


def _in_order(mutate_to: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases point a tensor at its new value, and so redirect an earlier scatter into it as well."""

    def repaired(changed: Any, value: Any, unsafe_alias: bool = False, **kwargs: Any) -> Any:
        storage = changed.data if isinstance(changed, ir.TensorBox) else changed
        buffer = storage.data if isinstance(storage, ir.StorageBox) else None
        if isinstance(buffer, ir.Buffer) and buffer.get_name() in V.graph.mutated_buffers:
            ir.MutationLayoutSHOULDREMOVE.realize_into(value, storage, unsafe_alias=unsafe_alias)
            return changed
        return mutate_to(changed, value, unsafe_alias, **kwargs)

    return repaired


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with (
        mock.patch.object(ir.FallbackKernel, "create", classmethod(_readers_first(ir.FallbackKernel.create.__func__))),
        # A descriptor that is used again would hide what was written to its tensor meanwhile.
        mock.patch.object(ir.TMADescriptor, "create", ir.TMADescriptor._create_impl),
        mock.patch.object(lowering, "mutate_to", _in_order(lowering.mutate_to)),
    ):
        yield


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    """Older releases take the check that a matrix was not singular for dead code."""
    check = torch.ops.aten._linalg_check_errors.default
    with contextlib.ExitStack() as stack:
        if effects._get_effect(check) is None:
            stack.callback(effects._register_effectful_op(check, effects._EffectType.ORDERED).destroy)
        yield
