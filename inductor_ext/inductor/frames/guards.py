"""Restates Dynamo's guards as paths. Whatever is not understood is left to a pruned copy of Dynamo's own tree.

A path takes what it expects from a call that passed the guards, and is at least as strict as those that it stands for.
"""

import ast
import collections
import enum
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo.guards import DictGuardManager

from .. import host
from . import getters
from .paths import Access, Path

Lineage = tuple[str, ...]  # the sources of a guard manager and of those above it

_SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_INDEXING = ("ListGetItemGuardAccessor", "TupleGetItemGuardAccessor", "GetItemGuardAccessor")
_IDENTITIES = ("ID_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH")
_OF_VALUES = ("TYPE_MATCH", "NOT_NONE", "EQUALS_MATCH", *_IDENTITIES)
_ALIASING = ("OBJECT_ALIASING", "NO_TENSOR_ALIASING")
# A copied tree would check these against the thread's state as the whole tree last saw it.
_DISPATCHING = ("TENSOR_MATCH", "DISPATCH_KEY_SET_MATCH")
_STRING = r"""('[^'\\]*')"""
_KEY = re.compile(rf"(?:key=)?(?:{_STRING}|(-?\d+))(?:, framelocals_idx=\d+)?")
_CONTAINS = re.compile(rf"(?:not )?___dict_contains\({_STRING}, ")
_LACKS = re.compile(rf"not hasattr\([^#]*, {_STRING}\)|hasattr\([^#]*, {_STRING}\) == False")
_TENSOR = re.compile(r"check_tensor\([^#]*, device=(?:None|\d+), requires_grad=\w+, size=(\[.*?\]), stride=(\[.*?\])\)")
_STEPS = {
    "GetGenericDictGuardAccessor": Path(Access.INSTANCE_DICT),
    "TypeDictGuardAccessor": Path(Access.TYPE_DICT),
    "TypeGuardAccessor": Path(Access.TYPE),
    "TypeMROGuardAccessor": Path(Access.MRO),
    "CodeGuardAccessor": Path(Access.ATTRIBUTE, "__code__"),
    "ClosureGuardAccessor": Path(Access.ATTRIBUTE, "__closure__"),
    "FuncDefaultsGuardAccessor": Path(Access.ATTRIBUTE, "__defaults__"),
    "FuncKwDefaultsGuardAccessor": Path(Access.ATTRIBUTE, "__kwdefaults__"),
}
_literal = functools.lru_cache(ast.literal_eval)


class Unsupported(Exception):
    """Dynamo's whole tree must be run."""


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return type(value) in _SCALARS or isinstance(value, enum.Enum)


def _is_builtin(value: Any, method: str, kinds: tuple[type, ...] = (dict, list, tuple)) -> bool:
    return any(getattr(type(value), method, None) is getattr(kind, method) for kind in kinds)


def _step(accessor: Any, value: Any) -> Path | None:
    kind, _, text = accessor.repr().removesuffix(")").partition("(")
    if kind == "GetAttrGuardAccessor":
        return Path(Access.ATTRIBUTE, accessor.get_attr_name())
    if kind == "GenericGetAttrGuardAccessor":
        return Path(Access.OWN_ATTRIBUTE, text)
    if not (found := _KEY.fullmatch(text)):
        return _STEPS.get(kind)
    key = found[1][1:-1] if found[1] else int(found[2])
    if kind in ("DictGetItemGuardAccessor", "FrameLocalsGuardAccessor"):
        return Path(Access.DICT_ITEM, key)
    return Path(Access.ITEM, key) if kind in _INDEXING and _is_builtin(value, "__getitem__", (list, tuple)) else None


def _tensor(text: str, value: Any) -> tuple[torch.Tensor, list[int]]:
    found = _TENSOR.match(text)
    is_plain = value.layout == torch.strided and not value.is_nested and not value._python_dispatch
    if not found or not is_plain:
        raise Unsupported(text)
    return value, [-1 if each is None else each for part in found.groups() for each in _literal(part)]


def _below(manager: Any) -> Iterator[Any]:
    yield from manager.get_child_managers()
    if isinstance(manager, DictGuardManager):
        yield from filter(None, (each for pair in manager.get_key_value_managers().values() for each in pair))


class _Plan:
    def __init__(self) -> None:
        self.fetch = host.adapter().fetch
        self.left: set[str] = set()
        self.slots: dict[int, int] = {}
        self.related: list[Any] = []  # kept so that no address in `slots` is used twice
        self.holders: dict[Any, list[Lineage]] = collections.defaultdict(list)  # of each aliasing guard
        self.split: set[Any] = set()  # aliasing guards with an end that no path reaches

    def leave(self, manager: Any, above: Lineage) -> None:
        lineage = (*above, manager.get_source())
        self.left.update(lineage)
        for leaf in manager.get_leaf_guards():
            if type(leaf).__name__ in _DISPATCHING:
                raise Unsupported(lineage[-1])
            self.split.add(leaf)
        for child in _below(manager):
            self.leave(child, lineage)

    def follow(self, manager: Any, step: Path | None, parent: Any, above: Lineage) -> list[Path]:
        """The paths that stand for a manager, or none if it is left to Dynamo."""
        try:
            value = self.fetch(step.access, step.key, parent) if step else None
        except Exception:
            step = None
        if step and (paths := getters.dependencies(parent, step)) and _asks_only_for_a_value(manager):
            return paths
        if step and (not isinstance(manager, DictGuardManager) or _has_plain_keys(value)):
            return [self.path(manager, step, value, (*above, manager.get_source()))]
        self.leave(manager, above)
        return []

    def path(self, manager: Any, step: Path, value: Any, lineage: Lineage) -> Path:
        fields: dict[str, Any] = {}
        children: list[Path] = []
        for leaf in manager.get_leaf_guards():
            if (checks := self._checks(leaf, value, lineage)) is None:
                self.left.update(lineage)
                self.split.add(leaf)
            else:
                children += checks.pop("children", ())
                fields |= checks
        for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
            is_hidden = isinstance(value, torch.Tensor)  # Dynamo reads a tensor's attributes past __torch_function__
            children += self.follow(child, None if is_hidden else _step(accessor, value), value, lineage)
        if isinstance(manager, DictGuardManager):
            keys, fields["type"] = tuple(value), id(type(value))
            children.append(Path(Access.KEYS, constant=(keys,)))
            for index, (_, child) in manager.get_key_value_managers().items():
                children += self.follow(child, Path(Access.DICT_ITEM, keys[index]), value, lineage) if child else []
        if isinstance(value, list | tuple):  # whose own `__getitem__` is assumed
            fields["type"] = id(type(value))
        return step._replace(children=children, **fields)

    def _checks(self, leaf: Any, value: Any, lineage: Lineage) -> dict[str, Any] | None:
        """The fields of a path that imply the guard."""
        kind, typed = type(leaf).__name__, {"type": id(type(value))}
        if kind in ("TYPE_MATCH", "NOT_NONE"):
            return typed
        if kind in _IDENTITIES:
            return {"identity": id(value)}
        if kind == "EQUALS_MATCH" and _is_constant(value):
            return {"constant": (value,)}
        if kind in ("LENGTH_CHECK", "DICT_LENGTH") and _is_builtin(value, "__len__"):
            return {**typed, "children": [Path(Access.LENGTH, constant=(len(value),))]}
        if kind in _ALIASING:
            self.holders[leaf].append(lineage)
            self.related.append(value)
            return {"slot": self.slots.setdefault(id(value), len(self.slots))}
        texts = leaf.verbose_code_parts()
        if kind == "TENSOR_MATCH":
            return {**typed, "tensor": _tensor(texts[0], value)}
        if kind == "DICT_CONTAINS" and isinstance(value, dict) and (found := _CONTAINS.match(texts[0])):
            key = found[1][1:-1]
            return {**typed, "children": [Path(Access.DICT_ITEM, key, absent=not dict.__contains__(value, key))]}
        if kind in ("NO_HASATTR", "DIMENSION_DYNAMIC_MARKING_GUARD") and all(lacks := [*map(_LACKS.match, texts)]):
            return {**typed, "children": _lacking([(each[1] or each[2])[1:-1] for each in lacks if each], value)}
        if kind in _DISPATCHING:
            raise Unsupported(texts)
        return None


def _asks_only_for_a_value(manager: Any) -> bool:
    return not any(_below(manager)) and all(type(each).__name__ in _OF_VALUES for each in manager.get_leaf_guards())


def _has_plain_keys(value: Any) -> bool:
    return _is_builtin(value, "__iter__", (dict,)) and {*map(type, value)} <= {str, int}


def _lacking(names: list[str], value: Any) -> list[Path]:
    """`hasattr` is slow to say no. Dynamo's marks on a tensor, and a module's attributes, are in known places."""
    kind = type(value)
    unlisted = [Path(Access.DICT_ITEM, name, absent=True) for name in names]
    if kind in (torch.Tensor, torch.nn.Parameter) and all(name.startswith("_dynamo_") for name in names):
        return [Path(Access.INSTANCE_DICT, children=unlisted)]
    usual = {name: getattr(torch.nn.Module, name) for name in ("__getattr__", "__getattribute__")}
    if any(getattr(kind, name, None) is not getter for name, getter in usual.items()):
        steps = (Path(Access.ATTRIBUTE, name, absent=True) for name in names)
        return [path for step in steps for path in getters.dependencies(value, step) or [step]]
    members = [Path(Access.DICT_ITEM, each, type=id(dict), children=unlisted) for each in _MEMBERS]
    return [
        Path(Access.TYPE, children=[Path(Access.ATTRIBUTE, "__getattr__", identity=id(usual["__getattr__"]))]),
        Path(Access.INSTANCE_DICT, children=members),
        *(Path(Access.OWN_ATTRIBUTE, name, absent=True) for name in names),
    ]


def restated(root: Any, variables: dict[str, Any], module: dict[str, Any]) -> list[Callable[..., bool]]:
    """Two checks that together imply `root`, which these variables and the module's globals have just passed.

    The first takes both, and the second only the variables.
    """
    plan = _Plan()
    local, shared = [], Path()
    for accessor, child in zip(root.get_accessors(), root.get_child_managers(), strict=True):
        if accessor.repr() == "GlobalsGuardAccessor":
            shared = plan.path(child, Path(), module, (child.get_source(),))
        else:
            local += plan.follow(child, _step(accessor, variables), variables, ())
    local.sort(key=lambda path: not path.tensor)  # a call with other inputs is turned away before the model is walked
    hold, _ = host.adapter().paths([Path(children=local), shared], len(plan.slots))
    left = plan.left.union([root.get_source()], *(each for leaf in plan.split for each in plan.holders.get(leaf, ())))
    return [hold, root.clone_manager(lambda manager: manager.get_source() in left).check]
