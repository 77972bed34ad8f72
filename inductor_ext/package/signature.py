"""From a call's arguments to a model's flat tensors, and from its flat outputs to its result. It needs no torch."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Spec = Mapping[str, Any]  # a node of what torch's `treespec_dumps` writes
_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list, "collections.namedtuple": tuple}


def _keys(spec: Spec) -> list[Any] | None:
    """Those of a dict, a dataclass or the like."""
    try:
        context = json.loads(spec["context"])
    except (TypeError, ValueError):
        return None
    if isinstance(context, list) and context and isinstance(context[0], list):  # a dataclass: its set and unset fields
        context = context[0]
    return context if isinstance(context, list) and len(context) == len(spec["children_spec"]) else None


def _children(spec: Spec, value: Any, where: str) -> list[tuple[str, Any]]:
    keys, count = _keys(spec), len(spec["children_spec"])
    if keys is None and isinstance(value, tuple | list) and len(value) == count:
        return [(f"{where}[{index}]", each) for index, each in enumerate(value)]
    if keys is not None and isinstance(value, Mapping) and value.keys() == set(keys):
        return [(f"{where}[{key!r}]", value[key]) for key in keys]
    if keys is not None and not isinstance(value, Mapping) and all(hasattr(value, str(key)) for key in keys):
        return [(f"{where}.{key}", getattr(value, key)) for key in keys]
    wanted = f"a sequence of {count}" if keys is None else f"a mapping with the keys {keys}"
    given = list(value) if isinstance(value, Mapping) else len(value) if isinstance(value, tuple | list) else None
    raise TypeError(
        f"input {where} should be {wanted}, but is a {type(value).__name__}" + f" of {given}" * (given is not None)
    )


def _rebuilt(spec: Spec, leaves: Iterator[Any]) -> Any:
    if spec["type"] is None:
        return next(leaves)
    children, keys = [_rebuilt(child, leaves) for child in spec["children_spec"]], _keys(spec)
    return _SEQUENCES.get(spec["type"], tuple)(children) if keys is None else dict(zip(keys, children, strict=True))


class Signature:
    def __init__(
        self, model: Mapping[str, Any], opener: Callable[[Any], Sequence[Any] | None] = lambda _: None
    ) -> None:
        """`opener` gives the parts of a container that is no dict or sequence, if it knows them."""
        positional, keywords = json.loads(model["in_spec"])[1]["children_spec"]
        self.names = [*model["arguments"], *(_keys(keywords) or ())]
        self.specs = [*positional["children_spec"], *keywords["children_spec"]]
        self.inputs, self.outputs, self.opener = model["inputs"], model["outputs"], opener
        self.out_spec = json.loads(model["out_spec"])[1]
        self.has_only_tensors = all("dtype" in each for each in self.inputs)
        self.is_flat = all(spec["type"] is None for spec in self.specs)

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        rest = self.names[len(args) :]
        if len(args) > len(self.names) or kwargs.keys() != set(rest):
            given = f"{len(args)} positional arguments" + (f" and {', '.join(kwargs)}" if kwargs else "")
            raise TypeError(f"the model takes ({', '.join(self.names)}), but is given {given}")
        return [*args, *(kwargs[name] for name in rest)]

    def _leaves(self, spec: Spec, value: Any, where: str) -> Iterator[Any]:
        if spec["type"] is None:
            yield value
            return
        parts = self.opener(value)
        children = (
            _children(spec, value, where) if parts is None else _children({**spec, "context": None}, parts, where)
        )
        for child, (place, part) in zip(spec["children_spec"], children, strict=True):
            yield from self._leaves(child, part, place)

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """Whatever stands where a tensor should."""
        values = args if len(args) == len(self.names) and not kwargs else self._bound(args, kwargs)
        if not self.is_flat:
            values = [leaf for each in zip(self.specs, values, self.names, strict=True) for leaf in self._leaves(*each)]
        if self.has_only_tensors:
            return values
        for described, value in zip(self.inputs, values, strict=True):
            is_plain = isinstance(value, bool | int | float | str | None)
            if "value" in described and not (
                is_plain and (value == described["value"] or repr(value) == repr(described["value"]))
            ):
                found = repr(value) if is_plain else f"a {type(value).__name__}"
                raise ValueError(
                    f"input {described['name']} was fixed at export as {described['value']!r}, but is {found}"
                )
        return [value for described, value in zip(self.inputs, values, strict=True) if "dtype" in described]

    def tensor_name(self, index: int) -> str:
        return str([each["name"] for each in self.inputs if "dtype" in each][index])

    def leaves(self, outputs: Sequence[Any], number: Callable[[Any], Any]) -> list[Any]:
        """A number leaves the library as a tensor."""
        return [
            each if "dtype" in described else described["value"] if "value" in described else number(each)
            for described, each in zip(self.outputs, outputs, strict=True)
        ]

    def result(self, leaves: Sequence[Any]) -> Any:
        """In plain tuples, lists and dicts."""
        return _rebuilt(self.out_spec, iter(leaves))
