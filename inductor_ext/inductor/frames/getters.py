"""Finds what a property or a `__getattribute__` depends on, so that it need not run on each call.

The lines that a look-up runs may only read the object's attributes, compare them and branch. Whatever those lines
could name must be a constant, a dict of constants or a method. While all of that stays, so does the outcome.
"""

import dis
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from .paths import Access, Path

_HARMLESS = re.compile(
    r"(LOAD|STORE)_FAST.*|LOAD_(CONST|SMALL_INT|ATTR|METHOD|SUPER_ATTR)|(COMPARE|CONTAINS|IS)_OP|TO_BOOL|UNARY_NOT"
    r"|(POP_)?JUMP_(IF|FORWARD).*|(PRE)?CALL(_FUNCTION|_METHOD)?|RETURN_(VALUE|CONST)"
    r"|RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|COPY(_FREE_VARS)?|PUSH_NULL|POP_TOP"
)
_BUILTINS = ("super", "getattr", "hasattr")
_IMPLICIT = ("__getattribute__", "__getattr__", "__bool__", "__len__", "__contains__", "__iter__", "__eq__", "__call__")
_SCALARS = (type(None), bool, int, float, str)
# Through these a look-up could reach further.
_FORBIDDEN = {name for kind in (dict, type, types.FunctionType, types.MethodType, *_SCALARS) for name in dir(kind)}
_FORBIDDEN -= {"get", "__dict__", *_IMPLICIT}


class _Unknown(Exception):
    """The look-up has to run."""


def _lines_run(owner: Any, step: Path) -> set[tuple[types.CodeType, int]]:
    lines, shadowed = set(), set()

    def trace(frame: types.FrameType, event: str, _: Any) -> Any:
        lines.add((frame.f_code, frame.f_lineno))
        shadowed.update(frame.f_globals.keys() & _BUILTINS)
        return trace

    sys.settrace(trace)
    try:
        found = (getattr if step.access is Access.ATTRIBUTE else object.__getattribute__)(owner, step.key)
    except AttributeError:
        found = None
    finally:
        sys.settrace(None)
    if shadowed or type(found) not in _SCALARS:
        raise _Unknown
    return lines


def _names_in(code: types.CodeType, line: int) -> Iterator[str]:
    offsets = {at for start, end, each in code.co_lines() if each == line for at in range(start, end)}
    for step in (each for each in dis.get_instructions(code) if each.offset in offsets):
        if step.opname == "LOAD_GLOBAL" and step.argval in _BUILTINS:
            continue
        if (step.opname, step.argval) == ("LOAD_DEREF", "__class__"):
            continue
        if not _HARMLESS.fullmatch(step.opname):
            raise _Unknown
        if isinstance(step.argval, str) and step.opname.startswith("LOAD_") and "FAST" not in step.opname:
            yield step.argval


def _kept(access: Access, key: Any, value: Any, names: list[str], *, binds: bool = False) -> Path:
    """A path that holds while the value does. Its strings, which `getattr` might be given, join the names."""
    if type(value) in _SCALARS:
        names += [value] if type(value) is str and value not in names else []
        return Path(access, key, constant=(value,))
    if type(value) is dict and all(type(each) is str for each in value):
        items = [_kept(Access.DICT_ITEM, *each, names) for each in value.items()]
        return Path(access, key, type=id(dict), children=[Path(Access.KEYS, constant=(tuple(value),)), *items])
    if binds and type(value) is property:
        getter = _kept(Access.ATTRIBUTE, "fget", value.fget, names, binds=True)
        return Path(access, key, type=id(property), children=[getter])
    if binds and type(value) is types.FunctionType and not (value.__defaults__ or value.__kwdefaults__):
        code = Path(Access.ATTRIBUTE, "__code__", constant=(value.__code__,))
        return Path(access, key, identity=id(value), children=[code])
    raise _Unknown


def _dependencies(owner: Any, step: Path) -> list[Path]:
    kinds = type(owner).__mro__[:-1]
    names = list({step.key, *_IMPLICIT, *(each for line in _lines_run(owner, step) for each in _names_in(*line))})
    tables = [object.__getattribute__(owner, "__dict__"), *map(vars, kinds)]
    found: list[list[Path]] = [[] for _ in tables]
    for each in names:  # which grow meanwhile
        if each in _FORBIDDEN:
            raise _Unknown
        for table, paths in zip(tables, found, strict=True):
            if each not in table:
                paths.append(Path(Access.DICT_ITEM, each, absent=True))
            elif (each, type(table[each])) != ("__dict__", types.GetSetDescriptorType):
                paths.append(_kept(Access.DICT_ITEM, each, table[each], names, binds=table is not tables[0]))
    own = Path(Access.INSTANCE_DICT, children=[Path(Access.KEYS, constant=(tuple(tables[0]),)), *found[0]])
    classes = [
        Path(Access.ITEM, place, identity=id(kind), children=[Path(Access.TYPE_DICT, children=paths)])
        for place, (kind, paths) in enumerate(zip(kinds, found[1:], strict=True))
    ]
    order = Path(Access.MRO, children=[Path(Access.LENGTH, constant=(len(kinds) + 1,)), *classes])
    return [own, Path(Access.TYPE, children=[order])]


def dependencies(owner: Any, step: Path) -> list[Path] | None:
    """Paths from an object that imply that a step to its attribute finds the same constant as now, or still nothing.

    None if no Python runs in the look-up, or if it does more than read.
    """
    kind = type(owner)
    if step.access not in (Access.ATTRIBUTE, Access.OWN_ATTRIBUTE) or not kind.__dictoffset__ or sys.gettrace():
        return None
    is_hooked = step.access is Access.ATTRIBUTE and isinstance(kind.__getattribute__, types.FunctionType)
    if issubclass(kind, type) or not (is_hooked or type(getattr(kind, step.key, None)) is property):
        return None
    try:
        return _dependencies(owner, step)
    except _Unknown:
        return None
