"""Prints planned Programs as C++. The words that steps pass are laid out in `wrappers/include/ix/program.h`."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import sympy

from . import cpp
from . import program as p
from .dtypes import DTYPES
from .expr import Expr, is_integer, symbol, symbols_of
from .lifetimes import is_library_op, prologue_length
from .planner import Place, Plan

_CPU_TYPES = {"ptr": "void*", "i64": "Word", "i32": "int32_t", "fp32": "float", "fp64": "double"}


class _Table(dict[Any, int]):
    """Numbers its keys in the order that they are first asked for."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


def print_cpp(program: p.Program, plans: Sequence[Plan]) -> str:
    return _Printer(program).print(plans)


class _Printer:
    def __init__(self, program: p.Program) -> None:
        self.program = program
        self.slots = _Table((name, index) for index, name in enumerate(program.inputs))
        self.ops = _Table()
        self.strings = _Table()
        self.gpu_kernels = _Table((kernel.name, n) for n, kernel in enumerate(program.gpu_kernels))
        self.regions = 0
        self.offsets: dict[Expr, sympy.Symbol] = {}
        self.live_scalars: dict[tuple[Expr, str], int] = {}  # inside a region: arguments that are re-pointed
        self.lines: list[str] = []
        self.depth = 1
        self.plan: Plan

    def print(self, plans: Sequence[Plan]) -> str:
        program = self.program
        defined = {step.symbol for step in p.walk(program.steps) if isinstance(step, p.Read | p.Let)}
        for each in sorted(defined, key=str):
            self._emit(f"{'Word' if each.is_integer else 'double'} {cpp.variable(each)};")
        start = prologue_length(program)
        self.plan = plans[0]
        self._steps(program.steps[:start])
        for plan in plans:
            self.plan = plan
            with self._block("" if plan.condition == 1 else f"if ({cpp.expression(plan.condition)}) "):
                self._name_offsets()
                self._steps(plan.program.steps[start:])
                self._call("host.output", len(program.outputs), self._values(plan.program.outputs))
                self._emit("return;")
        released = {step.block for plan in plans for step in p.walk(plan.program.steps) if isinstance(step, p.Release)}
        ops = [
            f"{{{cpp.string(name)}, {cpp.string(overload)}, OpKind::{kind.value}}}" for name, overload, kind in self.ops
        ]
        tables = {
            "inputs": ("bool", ["true" if name in released else "false" for name in program.inputs]),
            "ops": ("OpInfo", ops),
            "kernels": ("KernelInfo", [self._kernel_info(kernel) for kernel in program.gpu_kernels]),
            "strings": ("char* const", [f"{cpp.string(text)}" for text in self.strings]),
        }
        text = ["#include <ix/program.h>", "", "using namespace ix;", ""]
        text += [f"IX_EMBED(image{index});" for index in self.gpu_kernels.values()]
        text += dict.fromkeys(
            f'extern "C" void {kernel.entry}({", ".join(_CPU_TYPES[param.type] for param in kernel.params)});'
            for kernel in program.cpu_kernels
        )
        for name, (kind, rows) in tables.items():
            text += [f"static const {kind} {name}[] = {{", *(f"  {row}," for row in rows), "  {},", "};"]
        gpu = ["  Gpu& gpu = *call.gpu;"] if program.gpus else []
        text += ["", "static void run(const Call& call) {", "  Host& host = *call.host;", *gpu, *self.lines, "}", ""]
        counts = [f"{{{name}, {len(rows)}}}" for name, (_, rows) in tables.items()]
        fields = [
            "kAbiVersion",
            cpp.string(program.name),
            str([*program.gpus, p.CPU][0]),
            str(len(self.slots)),
            *counts,
        ]
        return "\n".join([*text, f"IX_EXPORT const Program ix_program = {{{', '.join(fields)}, run}};", ""])

    def _kernel_info(self, kernel: p.GpuKernel) -> str:
        params = "".join("m" if param.type == "tensormap" else "w" for param in kernel.params)
        image = f"image{self.gpu_kernels[kernel.name]}"
        numbers = (len(kernel.binary), kernel.device, kernel.threads, kernel.shared_bytes, kernel.cluster)
        flags = (str(flag).lower() for flag in (kernel.cooperative, kernel.dependent_launch, kernel.prefers_shared))
        return "{" + ", ".join([cpp.string(kernel.entry), cpp.string(params), image, *map(str, numbers), *flags]) + "}"

    def _emit(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextlib.contextmanager
    def _block(self, opening: str, closing: str = "") -> Iterator[None]:
        self._emit(opening + "{")
        self.depth += 1
        yield
        self.depth -= 1
        self._emit("}" + closing)

    @staticmethod
    def _array(name: str, words: Iterable[str]) -> str:
        text = ", ".join(words) or "0"
        return f"{'' if 'v_' in text else 'static '}const Word {name}[] = {{{text}}};"

    def _call(self, function: str, first: object, words: Iterable[str], comment: str = "") -> None:
        self._emit(
            f"{{ {self._array('w', words)} {function}({first}, w); }}{comment and '  // ' + cpp.string(comment)}"
        )

    def _name_offsets(self) -> None:
        """An offset in the arena that depends on sizes is computed once."""
        offsets = dict.fromkeys(place.offset for place in self.plan.places.values() if symbols_of([place.offset]))
        self.offsets = {offset: symbol(f"offset{n}") for n, offset in enumerate(offsets)}
        for offset, name in self.offsets.items():
            self._emit(f"const Word {cpp.variable(name)} = {cpp.expression(offset)};")

    def _address(self, view: p.View) -> tuple[int, Expr]:
        block, offset = self.plan.places.get(view.storage, Place(view.storage))
        return self.slots[block], self.offsets.get(offset, offset) + view.offset

    def _view(self, view: p.View) -> list[str]:
        device = self.plan.program.storages[view.storage].device
        head = (*self._address(view), DTYPES[view.dtype].code, device, int(view.whole), len(view.sizes))
        return [cpp.word(each) for each in (*head, *view.sizes, *view.strides)]

    def _values(self, values: Iterable[Any]) -> list[str]:
        return [word for value in values for word in self._value(value)]

    def _value(self, value: Any) -> list[str]:
        match value:
            case None:
                return ["kNone"]
            case p.View():
                return ["kTensor", *self._view(value)]
            case tuple():
                return ["kList", str(len(value)), *self._values(value)]
            case str():
                return ["kString", str(self.strings[value])]
            case p.Literal(kind, item):
                tag = "k" + kind.title().replace("_", "")
                if kind == "complex":
                    return [tag, *(cpp.float_bits(part, "fp64") for part in item)]
                return [tag, *(self._value(item) if kind == "number_as_tensor" else [cpp.word(item)])]
        return ["kInt", cpp.word(value)] if is_integer(value) else ["kFloat", cpp.float_bits(value, "fp64")]

    def _steps(self, steps: Iterable[p.Step], follows: bool = False) -> None:
        """`follows` says that the last work on the stream is a launch."""
        for step in steps:
            if not p.only_launches(step):
                self._step(step)
                follows &= isinstance(step, p.Declare | p.Allocate | p.Release | p.Let | p.Check)
                continue
            if isinstance(step, p.Launch):
                self._launch(step, follows)
            elif isinstance(step, p.Branch):
                self._branch(step, follows)
            else:
                self._steps(p.bodies(step)[0], follows)
            follows = True

    def _branch(self, step: p.Branch, follows: bool = False) -> None:
        with self._block(f"switch ({cpp.expression(step.selector)}) "):
            for index, body in enumerate(step.bodies):
                with self._block("default: " if index == len(step.bodies) - 1 else f"case {index}: ", " break;"):
                    self._steps(body, follows)

    def _step(self, step: p.Step) -> None:
        match step:
            case p.Allocate():
                block = self.plan.blocks[step.block]
                target = "gpu.scratch" if block.scratch else "host.allocate"
                self._emit(f"{target}({self.slots[block.name]}, {cpp.word(block.nbytes)}, {block.device});")
            case p.Release():
                self._emit(f"host.release({self.slots[step.block]});")
            case p.Let():
                self._emit(f"{cpp.variable(step.symbol)} = {cpp.expression(step.value)};")
            case p.Read(what="item"):
                reader = "host.int_item" if step.symbol.is_integer else "host.float_item"
                self._emit(
                    f"{{ {self._array('w', self._view(step.source))} {cpp.variable(step.symbol)} = {reader}(w); }}"
                )
            case p.Read():
                slot, _ = self._address(step.source)
                self._emit(f"{cpp.variable(step.symbol)} = host.measure({slot}, Measure::{step.what}, {step.dim});")
            case p.Check():
                with self._block(f"if (!{cpp.expression(step.condition)}) "):
                    self._call(
                        "host.fail", f"{cpp.string(step.message)}, {len(step.values)}", map(cpp.word, step.values)
                    )
            case p.Expect():
                flags = [str(int(step.aligned)), str(int(step.write_back))]
                self._call("host.expect", cpp.string(step.label), [*flags, *self._view(step.view)])
            case p.Launch():
                self._cpu_call(step)
            case p.Op():
                results = [str(n) for each in step.results for n in (self.slots[each.storage], each.index, each.item)]
                words = [*self._values(step.args), str(len(step.results)), *results]
                self._call("host.op", self.ops[step.name, step.overload, step.kind], words, step.name)
            case p.Bind():
                slots = [str(self.slots[name]) for name in step.storages]
                self._call("host.bind", len(slots), [*slots, *self._values(step.values)])
            case p.Branch():
                self._branch(step)
            case p.Loop():
                with self._block("for (;;) "):
                    self._steps(step.test)
                    self._emit(f"if (!{cpp.expression(step.condition)}) break;")
                    self._steps(step.body)
            case p.Region():
                self._region(step)

    def _cpu_call(self, step: p.Launch) -> None:
        args = []
        for arg in step.args:
            if isinstance(arg, p.View):
                slot, offset = self._address(arg)
                args.append(f"call.data[{slot}]" + ("" if offset == 0 else f" + {cpp.word(offset)}"))
            else:
                args.append(cpp.expression(arg))
        self._emit(f"{self.program.kernels[step.kernel].entry}({', '.join(args)});  // {cpp.string(step.kernel)}")

    @staticmethod
    def _scalar(value: Expr, kind: str) -> str:
        return cpp.float_bits(value, kind) if kind.startswith("fp") else cpp.word(value)

    def _launch(self, step: p.Launch, follows: bool) -> None:
        words = [cpp.word(size) for size in step.grid]
        for param, arg in zip(self.program.kernels[step.kernel].params, step.args, strict=True):
            if isinstance(arg, p.TensorMap):
                view = arg.view
                head = (*self._address(view), arg.element_type, DTYPES[view.dtype].itemsize, arg.swizzle, len(arg.box))
                words += map(cpp.word, (*head, *arg.box, *view.sizes, *view.strides))
            elif isinstance(arg, p.View):
                words += map(cpp.word, self._address(arg))
            elif (arg, param.type) in self.live_scalars:
                words += [str(self.live_scalars[arg, param.type]), "0"]
            else:
                words += ["-1", self._scalar(0 if arg is None else arg, param.type)]
        self._call("gpu.launch", f"{self.gpu_kernels[step.kernel]}, {str(follows).lower()}", words, step.kernel)

    def _region(self, region: p.Region) -> None:
        """A recording is found by the sizes and addresses baked into it. Everything else is re-pointed."""
        made = {name for step in region.steps for name in p.bound_by(step)}
        baked: set[sympy.Symbol] = set()
        pinned: set[int] = set()
        scalars: list[tuple[Expr, str]] = []
        for step in p.walk(region.steps):
            if p.bodies(step):
                baked |= p.symbols_in(step.selector) if isinstance(step, p.Branch) else set()
                continue
            views = p.views_in(step)
            baked |= symbols_of(self._address(view)[1] for view in views)
            if isinstance(step, p.Launch):
                baked |= p.symbols_in((step.grid, tuple(arg for arg in step.args if isinstance(arg, p.TensorMap))))
                params = self.program.kernels[step.kernel].params
                scalars += [
                    (arg, param.type) for param, arg in zip(params, step.args, strict=True) if symbols_of([arg])
                ]
            else:
                baked |= p.symbols_in(step)
            if is_library_op(step):
                pinned.update(self._address(view)[0] for view in views if view.storage not in made)
        for value, kind in dict.fromkeys(scalars):
            if not value.free_symbols <= baked:
                slot = self.live_scalars[value, kind] = self.slots[value, kind]
                self._emit(f"call.data[{slot}] = (char*){self._scalar(value, kind)};")
        used = {self._address(view)[0] for view in p.views_in(region) if view.storage not in made}
        moving = sorted(used - pinned | set(self.live_scalars.values()))
        with self._block(""):
            sizes = [
                cpp.word(each) if each.is_integer else cpp.float_bits(each, "fp64") for each in sorted(baked, key=str)
            ]
            self._emit(self._array("sizes", sizes))
            self._emit(self._array("slots", map(str, [*sorted(pinned), *moving])))
            library = str(any(map(is_library_op, region.steps))).lower()
            spans = f"{{sizes, {len(sizes)}}}, {{slots, {len(pinned)}}}, {{slots + {len(pinned)}, {len(moving)}}}"
            with self._block(f"replay(gpu, {{{self.regions}, {library}, {spans}}}, [&] ", ");"):
                self._steps(region.steps)
        self.regions += 1
        self.live_scalars = {}
