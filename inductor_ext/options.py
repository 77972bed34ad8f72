"""The options. Each is declared once, as a field of `Options`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .errors import OptionError, nearest

ENVIRONMENT_PREFIX = "INDUCTOR_EXT_"


def parse_flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError("it must be true or false")


def _option(default: Any, parse: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True)
class Options:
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


config = Config()


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options, parsed, and the rest, which are Inductor's."""
    ours = {name: _parse(name, value, name) for key, value in given.items() if (name := canonical(key)) in _FIELDS}
    return ours, {key: value for key, value in given.items() if canonical(key) not in _FIELDS}


def resolve(given: Mapping[str, Any]) -> Options:
    return Options(**{name: given[name] if name in given else getattr(config, name) for name in _FIELDS})


def names() -> list[str]:
    return list(_FIELDS)
