"""Inductor's calls to ATen and custom ops, as Op steps with every argument of the schema spelled out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.select_algorithm import extern_kernels
from torch._ops import OpOverload, OpOverloadPacket

from ...codegen import expr
from ...codegen import program as p
from ...codegen.dtypes import DTYPES
from ...errors import FallbackError, FallbackReason
from .. import sizes
from ..scope import Scope, exact, opaque, unbox
from ..values import device_code, dtype_name
from . import recordable

aten = torch.ops.aten

_ENUMS = {
    torch.strided: 0,
    torch.sparse_coo: 1,
    torch.sparse_csr: 2,
    torch._mkldnn: 3,
    torch.sparse_csc: 4,
    torch.sparse_bsr: 5,
    torch.sparse_bsc: 6,
    torch.jagged: 7,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


class _Mismatch(Exception):
    """The arguments are not this overload's."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, p.View | ir.Buffer | ir.ReinterpretView)


def _scalar(scope: Scope, value: Any) -> Any:
    if isinstance(value, complex):
        return p.Literal("complex", (value.real, value.imag))
    if not sizes.is_number(value):
        raise _Mismatch(value)
    return p.Literal("bool", scope.number(value)) if sizes.is_truth(value) else scope.number(value)


def _argument(scope: Scope, kind: Any, value: Any, length: int | None, numbers_are_tensors: bool) -> Any:
    value = unbox(value)
    if isinstance(value, ir.ShapeAsConstantBuffer):
        value = value.expr
    if isinstance(kind, torch.OptionalType):
        if value is None or isinstance(value, ir.NoneAsConstantBuffer):
            return None
        kind = kind.getElementType()
    if isinstance(kind, torch.ListType):
        if not isinstance(value, list | tuple):
            if not length:
                raise _Mismatch(value)
            value = [value] * length
        return tuple(_argument(scope, kind.getElementType(), each, None, numbers_are_tensors) for each in value)
    name = kind.kind()
    if _is_tensor(value):
        if name not in ("TensorType", "AnyType"):
            raise _Mismatch(value)
        return value if isinstance(value, p.View) else scope.view(value)
    if name == "TensorType":
        if not numbers_are_tensors:
            raise _Mismatch(value)
        return (
            p.Literal("undefined_tensor", 0) if value is None else p.Literal("number_as_tensor", _scalar(scope, value))
        )
    if name == "DeviceObjType":
        return p.Literal("device", device_code(torch.device(value)))
    if isinstance(value, torch.dtype):
        return DTYPES[dtype_name(value)].code
    if isinstance(value, torch.layout | torch.memory_format):
        return _ENUMS[value]
    if isinstance(value, str) and name in ("StringType", "AnyType"):
        return value
    scalar = _scalar(scope, value)
    if name in ("NumberType", "AnyType", "ComplexType"):
        return scalar
    if name in ("BoolType", "SymBoolType"):
        return p.Literal("bool", scope.number(value))
    if name in ("FloatType", "SymFloatType"):
        return expr.apply("to_float", scope.number(value)) if expr.is_integer(scope.number(value)) else scalar
    if name in ("IntType", "SymIntType", "ScalarTypeType", "LayoutType", "MemoryFormatType"):
        if expr.is_integer(scope.number(value)):
            return scope.number(value)
    raise _Mismatch(value)


def _bind(scope: Scope, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], named: bool) -> dict[str, Any]:
    formals = op._schema.arguments
    positional = [formal.name for formal in formals if not formal.kwarg_only]
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if len(args) > len(positional) or given.keys() - {formal.name for formal in formals}:
        raise _Mismatch(op)
    if any(formal.name not in given and not formal.has_default_value() for formal in formals):
        raise _Mismatch(op)
    return {
        formal.name: _argument(scope, formal.real_type, given.get(formal.name, formal.default_value), formal.N, named)
        for formal in formals
    }


def _runs_python(op: Any) -> bool:
    qualified = op._schema.name.replace("::", "/") + (
        f".{op._schema.overload_name}" if op._schema.overload_name else ""
    )
    keys = ("", "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return op.namespace != "aten" and any(f"{qualified}/{key}" in torch.library._impls for key in keys)


def call(
    scope: Scope, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[p.Result] = ()
) -> p.Op:
    """`target` is an overload, tried first, or a packet."""
    if not isinstance(target, OpOverload | OpOverloadPacket):
        raise FallbackError(FallbackReason.OP, f"{target} is not an op of torch's dispatcher")
    packet = getattr(target, "overloadpacket", target)
    candidates = [target] if isinstance(target, OpOverload) else []
    for op in (*candidates, *(getattr(packet, name) for name in packet.overloads())):
        try:
            bound = _bind(scope, op, args, kwargs, named=op is target)
        except _Mismatch:
            continue
        if torch._C._dispatch_has_kernel(op.name()):
            break
    else:
        raise FallbackError(FallbackReason.VALUE, f"{target} is given an argument that cannot be passed from C++")
    values = tuple(bound.values())
    views = p.views_in(values)
    schema = op._schema
    devices = {scope.builder.storages[view.storage].device for view in views}
    plain = len(devices) == 1 and min(devices) >= p.CPU and not any(view.dtype.startswith("complex") for view in views)
    if plain and recordable.is_library_call(schema.name, bound, min(devices)):
        written = tuple(
            n for n, formal in enumerate(schema.arguments) if formal.alias_info and formal.alias_info.is_write
        )
        return p.Op(
            schema.name, schema.overload_name, p.map_views(values, exact), tuple(results), p.OpKind.LIBRARY, written
        )
    kind = p.OpKind.PYTHON if _runs_python(op) else p.OpKind.NATIVE
    return p.Op(schema.name, schema.overload_name, p.map_views(values, opaque), tuple(results), kind)


def _target(node: Any) -> Any:
    if node.op_overload is not None:
        return node.op_overload
    root, *path = node.python_kernel_name.removeprefix("torch.ops.").split(".")
    if root != "extern_kernels":
        return functools.reduce(getattr, path, getattr(torch.ops, root.removesuffix("_ops")))
    function = getattr(extern_kernels, path[0])
    if function.__name__ == "bias_addmm":
        return aten.addmm
    name = getattr(function, "__name__", "")
    return getattr(aten, name) if function is getattr(torch, name, None) else function


def signature(scope: Scope, node: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """The op that an extern node calls, its arguments and its keywords."""
    args, kwargs = [*node.inputs, *node.constant_args], dict(node.kwargs)
    if isinstance(node, ir.FallbackKernel):
        args, rest = node.unflatten_args(node.inputs, node.constant_args)
        kwargs |= rest
        kwargs.update(
            zip(getattr(node, "out_arg_names", ()), getattr(node, "out_variant_output_nodes", ()), strict=True)
        )
    elif isinstance(node, ir.DeviceCopy):
        # A later CPU kernel would not wait for an asynchronous copy from the GPU.
        non_blocking = bool(node.constant_args[0]) and node.get_device().type != "cpu"
        return aten.copy_.default, [node.output_view or node, node.inputs[0], non_blocking], {}
    elif isinstance(node, ir.ExternKernelOut):
        out = (
            [formal.name for formal in node.op_overload._schema.arguments if formal.is_out] if node.op_overload else []
        )
        kwargs[out[0] if out else "out"] = node.output_view or node
        if node.python_kernel_name == "extern_kernels.bias_addmm":  # cuBLASLt fuses a bias only if it is a vector
            bias = scope.view(args[0])
            if len(bias.sizes) == 2 and (bias.strides[0] == 0 or bias.sizes[0] == 1):
                args[0] = p.View(bias.storage, bias.dtype, bias.sizes[1:], bias.strides[1:], bias.offset)
    elif isinstance(node, ir.IndexPutFallback):
        tensors = iter(node.inputs[2:])
        indices = [None if index is None else next(tensors) for index in node.indices]
        return aten.index_put_.default, [node.inputs[0], indices, node.inputs[1], *node.constant_args], {}
    elif isinstance(node, ir.ScatterFallback):
        source = node.inputs[2] if node.src_is_tensor else node.constant_args[1]
        args = [node.inputs[0], node.constant_args[0], node.inputs[1], source]
        if "scatter_reduce" not in node.python_kernel_name:
            kwargs = {"reduce": kwargs["reduce"]} if kwargs["reduce"] else {}
        return node.op_overload.overloadpacket, args, kwargs
    return _target(node), list(args), kwargs
