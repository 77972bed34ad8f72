"""The options. Each is declared once, as a field of `Options`."""

import contextlib
import dataclasses
import inspect
import json
import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import switches
from .errors import OptionError, nearest

ENVIRONMENT_PREFIX = "INDUCTOR_EXT_"


def parse_flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError("it must be true or false")


def parse_names(value: Any) -> tuple[str, ...]:
    parts = [value] if isinstance(value, str) else value or ()
    if not isinstance(parts, list | tuple | set | frozenset) or not all(isinstance(part, str) for part in parts):
        raise ValueError("it must be a list of names, or names separated by commas")
    return tuple(dict.fromkeys(name.lower() for part in parts for name in re.findall(r"[^\s,;'\"\[\]]+", part)))


@dataclasses.dataclass(frozen=True)
class Order:
    """Names to try first: for every op, or for the ops that are listed."""

    everywhere: tuple[str, ...] = ()
    by_op: tuple[tuple[str, tuple[str, ...]], ...] = ()


def _parse_order(value: Any) -> Order:
    if isinstance(value, Order):
        return value
    if isinstance(value, str) and value.strip().startswith("{"):
        value = json.loads(value)
    elif isinstance(value, str) and "=" in value:  # gelu=mine,inductor; mm=builtin
        first, *rest = re.split(r"([\w.:]+)\s*=", value)
        if first.strip():
            raise ValueError(f"{first.strip()!r} comes before the first op")
        value = dict(zip(rest[::2], rest[1::2], strict=True))
    if isinstance(value, Mapping):
        ops = (op.__name__ if inspect.isfunction(op) else str(op).strip() for op in value)
        order = Order(by_op=tuple(zip(ops, map(parse_names, value.values()), strict=True)))
    else:
        order = Order(parse_names(value))
    if any("fastest" in names and len(names) > 1 for names in (order.everywhere, *dict(order.by_op).values())):
        raise ValueError("'fastest' stands alone")
    return order


def _parse_function(value: Any) -> Callable[..., Any] | None:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value.strip())
        except Exception as error:
            raise ValueError(f"it cannot be imported ({type(error).__name__}: {error})") from None
        if value is None:
            raise ValueError("it is not callable")
    if value is not None and not callable(value):
        raise ValueError("it is not callable")
    return value


def _option(default: Any, parse: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True)
class Options:
    override_order: Order = _option(Order(), _parse_order)
    override_order_fn: Callable[..., Any] | None = _option(None, _parse_function)
    disabled_overrides: tuple[str, ...] = _option((), parse_names)
    verify_overrides: bool = _option(False, parse_flag)
    cuda_graphs: bool = _option(True, parse_flag)
    strict: bool = _option(False, parse_flag)


_FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def canonical(key: str) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _parse(name: str, value: Any, given_as: str) -> Any:
    try:
        return _FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        raise OptionError(f"{given_as} cannot be {value!r}: {error}") from None


class Config:
    """Process-wide values of the options. They come after `options=`, and before the environment."""

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"inductor_ext has no option {name!r}.{nearest(name, _FIELDS)}")
        variable = ENVIRONMENT_PREFIX + name.upper()
        text = os.environ.get(variable, "").strip()
        return _parse(name, text, variable) if text else _FIELDS[name].default

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FIELDS:
            raise OptionError(f"inductor_ext has no option {name!r}.{nearest(name, _FIELDS)}")
        vars(self)[name] = _parse(name, value, name)
        switches.changed()

    def __dir__(self) -> list[str]:
        return [*_FIELDS, "patch"]

    @contextlib.contextmanager
    def patch(self, **values: Any) -> Iterator[None]:
        before = {name: vars(self)[name] for name in values if name in vars(self)}
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            for name in values:
                vars(self).pop(name, None)
            vars(self).update(before)
            switches.changed()


config = Config()


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options, parsed, and the rest, which are Inductor's."""
    ours = {name: _parse(name, value, name) for key, value in given.items() if (name := canonical(key)) in _FIELDS}
    return ours, {key: value for key, value in given.items() if canonical(key) not in _FIELDS}


def resolve(given: Mapping[str, Any]) -> Options:
    return Options(**{name: given[name] if name in given else getattr(config, name) for name in _FIELDS})


def names() -> list[str]:
    return list(_FIELDS)
