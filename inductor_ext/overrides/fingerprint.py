"""A hash of what some Python code would do: its bytecode, and everything that it can reach by name."""

import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# Their versions are in every cache key already.
TRUSTED = {"torch", "triton", "inductor_ext", "numpy", "sympy", *sys.stdlib_module_names} - {"__main__"}
_LANGUAGE_OF = {"triton": "triton", "helion": "helion", "cutlass": "cutedsl", "flydsl": "flydsl"}
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, type(...))
_OBJECT_DEPTH = 4  # an arbitrary object can lead to the whole heap


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return name.split(".")[0] if isinstance(name, str) else ""


@functools.lru_cache(maxsize=4096)
def _code(code: types.CodeType) -> tuple[str, tuple[str, ...]]:
    """A hash of the code, and the names that it and the functions inside it use."""
    parts, names = [repr((code.co_code, code.co_names, code.co_varnames, code.co_argcount))], list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            text, inner = _code(constant)
            parts.append(text)
            names += inner
        else:
            parts.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
    return hashlib.sha256(repr(parts).encode()).hexdigest(), tuple(dict.fromkeys(names))


class Fingerprint:
    def __init__(self, *values: Any) -> None:
        self.languages: set[str] = set()  # whose kernels the code refers to
        self.complete = True  # False if it reaches a gradient formula that cannot be inspected
        self._parts: list[str] = []
        self._seen: dict[int, Any] = {}
        for value in values:
            self._add(value, 0)
        self.digest = hashlib.sha256("\0".join(self._parts).encode(errors="replace")).hexdigest()[:32]
        self._seen.clear()

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, PLAIN):
            self._parts.append(repr(value))
        elif id(value) in self._seen:
            self._parts.append(f"#{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._parts.append(type(value).__qualname__)
            parts, depth = self._parts_of(value, depth)
            for part in parts:
                self._add(part, depth)
            self._parts.append(")")

    def _parts_of(self, value: Any, depth: int) -> tuple[Any, int]:
        match value:
            case types.FunctionType() if _package(value) not in TRUSTED:
                return self._function(value), 0
            case types.FunctionType():  # it may be a decorator's wrapper round the user's code
                return (value.__module__, value.__qualname__, getattr(value, "__wrapped__", None)), depth
            case types.MethodType():
                return (value.__func__, value.__self__), depth
            case functools.partial():
                return (value.func, value.args, value.keywords), depth
            case list() | tuple():
                return tuple(value), depth
            case set() | frozenset():
                return sorted(value, key=repr), depth
            case dict():
                return [part for pair in list(value.items()) for part in pair], depth
            case torch.Tensor():
                return self._tensor(value), depth
            case torch._ops.OpOverloadPacket():
                return [getattr(value, name) for name in value.overloads()] if is_custom(value) else (
                    str(value),
                ), depth
            case torch.library.CustomOpDef():
                return (value._opoverload,), depth
            case torch._ops.OpOverload():
                return self._op(value), depth
            case types.ModuleType() | types.BuiltinFunctionType():
                return (value.__name__,), depth
            case type() if _package(value) in TRUSTED:
                return (value.__qualname__,), depth
            case type():
                return [each for name, each in vars(value).items() if callable(each) or name[:2] != "__"] + [
                    value.__bases__
                ], depth + 1
            case staticmethod() | classmethod():
                return (value.__func__,), depth
        package = _package(type(value))
        if package in _LANGUAGE_OF and hasattr(value, "fn"):  # a kernel, whose other attributes are caches
            self.languages.add(_LANGUAGE_OF[package])
            return (
                value.fn,
                [str(config) for config in getattr(value, "configs", ())],
                getattr(value, "values", None),
            ), depth
        if isinstance(value, np.ndarray | np.generic):
            return (value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()), depth
        inspectable = (
            package not in TRUSTED
            or dataclasses.is_dataclass(value)
            or isinstance(value, torch.nn.Module | types.SimpleNamespace)
        )
        if inspectable and hasattr(value, "__dict__") and depth < _OBJECT_DEPTH:
            return (type(value), vars(value)), depth + 1
        return (re.sub("0x[0-9a-f]+", "", repr(value)), inspect.getattr_static(value, "__wrapped__", None)), depth

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        digest, names = _code(function.__code__)
        yield from (digest, function.__defaults__, function.__kwdefaults__)
        reached = [function.__globals__[name] for name in names if name in function.__globals__]
        reached += [sys.modules[name] for name in names if name in sys.modules and name.split(".")[0] not in TRUSTED]
        for cell in function.__closure__ or ():
            try:
                reached.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
        modules: set[int] = set()
        for value in reached:  # grows, to follow `module.helper` and `torch.ops.library.op`
            if value is torch and "ops" in names:
                reached.append(torch.ops)
            if isinstance(value, types.ModuleType) and id(value) not in modules:
                modules.add(id(value))
                if value is torch.ops or isinstance(value, torch._ops._OpNamespace) or _package(value) not in TRUSTED:
                    self.languages.update([_LANGUAGE_OF[_package(value)]] if _package(value) in _LANGUAGE_OF else ())
                    reached += [found for name in names if (found := _member(value, name)) is not None]
            else:
                yield value

    @staticmethod
    def _tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return (str(tensor.shape), tensor.dtype)
        with torch.utils._python_dispatch._disable_current_modes():
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return tuple(tensor.shape), tensor.dtype, tensor.device, hashlib.sha256(data).hexdigest()

    def _op(self, op: Any) -> Iterator[Any]:
        """Everything about a custom op that tracing bakes into a graph."""
        yield str(op._schema)
        if not is_custom(op):
            return
        name = op._schema.name
        entry = torch._library.simple_registry.singleton.find(op.name())
        definition = torch._library.custom_ops._maybe_get_opdef(op)
        yield [str(tag) for tag in op.tags]
        if definition:
            yield from (definition._abstract_fn, definition._backward_fn, definition._setup_context_fn)
            if name in torch._library.triton.triton_ops_to_kernels:  # its body is traced as well
                yield [cell.cell_contents for cell in definition._init_fn.__closure__ or ()]
        else:
            yield entry.fake_impl.kernel and entry.fake_impl.kernel.func
            traced = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd", "Meta")
            prefix = op.name().replace("::", "/")
            self.complete &= not any(
                f"{prefix}/{key}" in torch.library._impls
                for key in ("", *traced)
                if key != "Meta" or not entry.fake_impl.kernel
            )


def _member(module: Any, name: str) -> Any:
    """An op's namespace finds its members on demand. Any other module is not asked to import more."""
    if isinstance(module, torch._ops._OpNamespace):
        return getattr(module, name, None)
    return vars(module).get(name)


def is_custom(op: Any) -> bool:
    return not str(op).startswith(("aten.", "prims.", "inductor_ext.", "_c10d_functional", "_dtensor."))
