"""A Program as text for people."""

from collections.abc import Iterable, Iterator
from typing import Any

from . import program as p


def device_name(device: int) -> str:
    return {p.CPU: "cpu", p.PINNED: "pinned", p.META: "meta"}.get(device, f"gpu:{device}")


def _join(values: Iterable[Any]) -> str:
    return ", ".join(map(_value, values))


def _value(value: Any) -> str:
    match value:
        case p.View(whole=True):
            return value.storage
        case p.View():
            offset = f"+{value.offset}" if value.offset != 0 else ""
            return f"{value.storage}{offset}:{value.dtype}[{_join(value.sizes)}]{{{_join(value.strides)}}}"
        case p.TensorMap():
            return f"tensormap({_value(value.view)}, box={value.box})"
        case p.Literal():
            return f"{value.kind}({_value(value.value)})"
        case tuple():
            return f"[{_join(value)}]"
        case str():
            return repr(value)
    return str(value)


def _headline(step: p.Step, program: p.Program) -> str:
    match step:
        case p.Declare():
            storage = program.storages[step.storage]
            return f"{storage.name} = buffer({storage.nbytes} bytes, {device_name(storage.device)})"
        case p.Read():
            dim = step.dim if step.what in ("size", "stride") else ""
            return f"{step.symbol} = {_value(step.source)}.{step.what}({dim})"
        case p.Let():
            return f"{step.symbol} = {step.value}"
        case p.Check():
            return f"check {step.condition}, {step.message!r}"
        case p.Expect(view):
            return f"expect {view.storage}:{view.dtype}[{_join(view.sizes)}]{{{_join(view.strides)}}}"
        case p.Launch():
            grid = f"[{_join(step.grid)}]" if step.grid else ""
            return f"{step.kernel}{grid}({_join(step.args)})"
        case p.Op():
            results = f"{', '.join(p.bound_by(step))} = " if step.results else ""
            return f"{results}{step.name}.{step.overload or 'default'}({_join(step.args)})"
        case p.Bind():
            return f"{', '.join(step.storages)} = {_join(step.values)}"
        case p.Branch():
            return f"branch on {step.selector}"
        case p.Loop():
            return f"loop while {step.condition}"
        case p.Abreast():
            return "side by side"
        case p.Region():
            return "replay"
    return f"{type(step).__name__.lower()} {step.block}"


def _lines(steps: tuple[p.Step, ...], program: p.Program) -> Iterator[str]:
    for step in steps:
        yield _headline(step, program)
        for body in p.bodies(step):
            yield "{"
            yield from (f"  {line}" for line in _lines(body, program))
            yield "}"


def describe(program: p.Program) -> str:
    lines = [*_lines(program.steps, program), f"return {_join(program.outputs)}"]
    return f"program {program.name}({', '.join(program.inputs)})\n" + "".join(f"  {line}\n" for line in lines)
