"""Which overrides exist."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .. import switches
from ..errors import OptionError, OverrideError, nearest
from ..options import parse_flag, parse_names
from . import languages

ENTRY_POINT_GROUP = "inductor_ext.overrides"
USER, NATIVE, BUILTIN, INDUCTOR, FASTEST = "user", "native", "builtin", "inductor", "fastest"
_RESERVED = {NATIVE, BUILTIN, INDUCTOR, FASTEST, *languages.LANGUAGES}

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Override:
    name: str
    op: Any = None  # an overload, a packet or a pattern
    function: Any = None
    device: tuple[str, ...] = ()
    cond: Callable[..., Any] | None = None
    priority: int = 0
    unconditional: bool = False
    language: str | None = None
    backward: Callable[..., Any] | None = None
    group: str = USER
    source: str = ""
    targets: tuple[Any, ...] = ()  # the overloads that `op` stands for, or the pattern
    on_request: bool = False  # tried only if it is named, or timed
    late: bool = False  # waits for the decomposed graph, which costs less than intercepting the trace
    rewrite: bool = False  # restates a call, which another candidate then computes
    differentiable: bool = False  # its function is traced with gradients on, and brings its own backward pass
    hides: tuple[str, ...] = ()  # parts of the names of the ops that `op` would otherwise be spelled out as

    def __str__(self) -> str:
        return f"override {self.name!r}" + (f" ({self.source})" if self.source else "")


_lock = threading.RLock()
_overrides: dict[tuple[str, Any], Override] = {}
_names_ever: set[str] = set()  # an order may go on naming an override that has been removed
_aot_enabled = True


def is_pattern(op: Any) -> bool:
    return not hasattr(type(op), "overloads") and not hasattr(op, "_schema")


def op_name(op: Any) -> str:
    return getattr(op, "__name__", type(op).__name__) if is_pattern(op) else str(op)


def find_op(name: str) -> Any:
    """Takes "gelu", "aten::gelu", "aten.gelu.default" and "torch.ops.aten.gelu". None if there is no such op."""
    import torch

    parts = name.strip().removeprefix("torch.ops.").replace("::", ".").split(".")
    for path in (parts, ["aten", *parts], [part.lower() for part in parts], ["aten", parts[0].lower(), *parts[1:]]):
        if 2 <= len(path) <= 3 and all(part.isidentifier() for part in path):
            with contextlib.suppress(AttributeError):
                if not is_pattern(found := functools.reduce(getattr, path, torch.ops)):
                    return found
    return None


def op_names() -> set[str]:
    import torch

    return {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def overloads(op: Any) -> tuple[Any, ...]:
    """A packet stands for the overloads that the dispatcher knows, other than its out= forms."""
    import torch

    if not hasattr(op, "_qualified_op_name"):
        return (op,)
    found = (getattr(op, name) for name in op.overloads())
    known = [each for each in found if torch._C._dispatch_has_kernel(each.name())]
    return tuple(each for each in known if not any(formal.is_out for formal in each._schema.arguments))


def _resolve(op: Any) -> Any:
    import torch

    if isinstance(op, str):
        if (found := find_op(op)) is None:
            raise OverrideError(f"there is no op {op!r}.{nearest(op if '::' in op else f'aten::{op}', op_names())}")
        return found
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if not callable(op):
        raise OverrideError(f"{op!r} is not an op, an op's name or a function that spells a pattern")
    is_torch_function = (getattr(op, "__module__", None) or "torch").split(".")[0] == "torch"
    if is_pattern(op) and is_torch_function and (found := find_op(getattr(op, "__name__", ""))):
        return found  # such as torch.nn.functional.gelu
    return op


def _devices(device: Any) -> tuple[str, ...]:
    import torch

    names = parse_names([*map(str, device)] if isinstance(device, list | tuple | set) else device and str(device))
    try:
        return tuple(str(torch.device(re.sub("^(hip|rocm|gpu)", "cuda", name))) for name in names)
    except RuntimeError:
        raise OverrideError(f"{device!r} is not a device") from None


def _source(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code:
        return f"{code.co_filename}:{code.co_firstlineno}"
    caller = sys._getframe(2)
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def _required(target: Any) -> tuple[list[None], dict[str, None]]:
    if is_pattern(target):
        return [None] * len(inspect.signature(target).parameters), {}
    formals = [formal for formal in target._schema.arguments if not formal.has_default_value()]
    return [None for formal in formals if not formal.kwarg_only], {f.name: None for f in formals if f.kwarg_only}


def _check_signature(entry: Override, function: Any, role: str) -> None:
    """Rejects a function that could take no call of any target. A particular call is checked when it is met."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # written in C
        return
    for target in entry.targets:
        args, kwargs = _required(target)
        with contextlib.suppress(TypeError):
            signature.bind_partial(*args, **kwargs)
            return
    wanted = inspect.signature(entry.op) if is_pattern(entry.op) else entry.targets[0]._schema
    raise OverrideError(f"{entry}: its {role} takes {signature}, but {op_name(entry.op)} is called as {wanted}")


def override(
    op: Any,
    *,
    name: str,
    device: Any = None,
    cond: Callable[..., Any] | None = None,
    priority: int = 0,
    unconditional: bool = False,
    language: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers the decorated function as a way to compute `op` in graphs that this backend compiles.

    `op` is an overload, a packet, a name such as "aten::gelu", or a function that spells a pattern of several ops.
    `cond` gets the op's arguments as fake tensors. `backward(grad, *args, **kwargs)` returns a gradient for each
    positional argument; without it, the gradient is the replaced op's.
    """
    if not isinstance(name, str) or parse_names(name) != (name.lower(),) or "=" in name:
        raise OverrideError(f"an override's name must be one word, with no separators: {name!r}")
    if name.lower() in _RESERVED or name.lower().startswith((f"{BUILTIN}_", f"{NATIVE}:")):
        raise OverrideError(f"the name {name!r} is reserved")
    if unconditional and cond is not None:
        raise OverrideError(f"override {name!r} is unconditional, so it cannot have a condition")
    if not isinstance(priority, int | float):
        raise OverrideError(f"override {name!r}: its priority must be a number, not {priority!r}")
    op, devices = _resolve(op), _devices(device)
    targets = overloads(op)
    if not targets:
        raise OverrideError(f"override {name!r}: {op} never reaches torch's dispatcher")

    def register(function: Function) -> Function:
        stated = language or getattr(function, "language", None)
        entry = Override(
            name, op, function, devices, cond, priority, unconditional, stated and languages.parse(stated), backward,
            source=_source(function), targets=targets,
        )  # fmt: skip
        for role, each in (("function", function), ("condition", cond)):
            if not callable(each) and (each is not None or role == "function"):
                raise OverrideError(f"{entry}: its {role} is not callable")
            if each is not None:
                _check_signature(entry, each, role)
        with _lock:
            key = (name.lower(), getattr(op, "__qualname__", op) if is_pattern(op) else op)
            _overrides.pop(key, None)
            _overrides[key] = entry
            _names_ever.add(name.lower())
            switches.changed()
        return function

    return register


def remove(name: str) -> None:
    with _lock:
        keys = [key for key in _overrides if key[0] == name.strip().lower()]
        if not keys:
            raise OverrideError(f"there is no override {name!r}.{nearest(name, (key[0] for key in _overrides))}")
        for key in keys:
            del _overrides[key]
        switches.changed()


def registered() -> list[Override]:
    """The user's overrides, oldest first."""
    with _lock:
        return list(_overrides.values())


def names_ever() -> set[str]:
    with _lock:
        return set(_names_ever)


def disabled(*names: str) -> contextlib.AbstractContextManager[None]:
    """Switches off overrides, groups or kernel languages inside a `with`; everything, if no name is given."""
    if not names:
        return switches.scoped(all_disabled=True)
    return switches.scoped(disabled=switches.scope.get().disabled | set(parse_names(names)))


def _unconditional_masked() -> contextlib.AbstractContextManager[None]:
    """For a test that needs the replaced op's own values."""
    return switches.scoped(unconditional_masked=True)


def set_aot_enabled(enabled: bool) -> None:
    """Switches the kernels that ship with this package on or off, for the whole process."""
    global _aot_enabled
    _aot_enabled = parse_flag(enabled)
    switches.changed()


def aot_enabled() -> bool:
    text = os.environ.get("INDUCTOR_EXT_DISABLE_AOT", "").strip()
    try:
        forbidden = bool(text) and parse_flag(text)
    except ValueError as error:
        raise OptionError(f"INDUCTOR_EXT_DISABLE_AOT cannot be {text!r}: {error}") from None
    twin = getattr(sys.modules.get("torch._native"), "aot_enabled", None)
    return _aot_enabled and not forbidden and (twin is None or twin())


@functools.cache
def load_entry_points() -> None:
    """An entry point names a module that registers overrides when it is imported, or a function that does."""
    import importlib.metadata

    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry.load()
            if callable(loaded):
                loaded()
        except Exception as error:
            raise OverrideError(f"the overrides of entry point {entry.name} = {entry.value} failed to load") from error
