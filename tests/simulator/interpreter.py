"""Runs a compiled kernel's source on raw addresses, in Triton's interpreter."""

import contextlib
import functools
import itertools
import struct
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_SCALARS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_MATH = (
    "erf exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh pow isnan isinf floor ceil trunc signbit fmod copysign"
)
_builder = interpreter.interpreter_builder


def _as_numbers(handle):
    """The interpreter keeps bfloat16 as its bits."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(handle, target, *rounding):
    data = _as_numbers(handle).data
    if target.scalar == tl.bfloat16:
        data = torch.from_numpy(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target.scalar)


def _dot(a, b, total, *precision):
    product = np.matmul(_as_numbers(a).data, _as_numbers(b).data, dtype=total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _with_boolean_mask(access, position):
    def function(*args):
        mask = interpreter.TensorHandle(args[position].data.astype(bool), tl.int1)
        return access(*args[:position], mask, *args[position + 1 :])

    return function


def _math(name):
    def function(*args):
        operands = [torch.from_numpy(np.array(arg.handle.data)) if isinstance(arg, tl.tensor) else arg for arg in args]
        data = getattr(torch, name)(*operands).numpy()
        widest = max((arg for arg in args if isinstance(arg, tl.tensor)), key=lambda arg: arg.handle.data.size)
        element = tl.int1 if data.dtype == bool else widest.dtype
        kind = tl.block_type(element, widest.type.shape) if widest.type.is_block() else element
        return tl.tensor(interpreter.TensorHandle(data, element), kind)

    return function


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


class _Reduction:
    """The interpreter combines elements one by one in Python, unless it knows the function by identity."""

    def __init__(self):
        self.apply = interpreter.ReduceOps.apply_impl

    def __get__(self, ops, owner):
        known = {"maximum": np.max, "minimum": np.min, "any_combine": np.max}.get(ops.combine_fn.fn.__name__)
        if known is None:
            return functools.partial(self.apply, ops)
        return lambda args: ops.to_tensor(known(args[0].handle.data, ops.axis, keepdims=ops.keep_dims), args[0].dtype)


@contextlib.contextmanager
def _interpreting(function):
    """Patches that the interpreter would otherwise need TRITON_INTERPRET for, or lacks."""
    with contextlib.ExitStack() as stack:
        for user in (function, tl.rand.fn):  # the second sees the language as `triton.language.core`
            stack.callback(interpreter._patch_lang(user).restore)
        for owner, name, replacement in (
            (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
            (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
            (interpreter.ReduceOps, "apply_impl", _Reduction()),
            (_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),  # computed, never checked
            (_builder, "cast_impl", _cast),
            (_builder, "create_fp_to_fp", _cast),
            (_builder, "create_dot", _dot),
            (_builder, "create_masked_load", _with_boolean_mask(_builder.create_masked_load, 1)),
            (_builder, "create_masked_store", _with_boolean_mask(_builder.create_masked_store, 2)),
            (_builder, "create_atomic_rmw", _with_boolean_mask(_builder.create_atomic_rmw, 3)),
            (tl, "inline_asm_elementwise", lambda *args, **kwargs: None),  # only ever a prefetch or a fence
            (cuda, "gdc_wait", lambda: None),
            (cuda, "gdc_launch_dependents", lambda: None),
            *((libdevice, name, _math(name)) for name in _MATH.split()),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _argument(kind, raw):
    code = "Q" if kind.startswith("*") else _SCALARS[kind]
    element = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array(struct.unpack_from(code, raw), dtype=code), element), element)


def run(compiled, params, raw_arguments, grid):
    source = compiled.source
    function, names = source.fn.fn, source.fn.arg_names
    arguments = {names[path[0]]: value for path, value in source.constants.items()}
    arguments.update(
        (each.name, _argument(source.signature[each.name], raw))
        for each, raw in zip(params, raw_arguments, strict=False)
    )
    with _interpreting(function):
        _builder.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            _builder.set_grid_idx(*index)
            _rewritten(function)(**arguments)
