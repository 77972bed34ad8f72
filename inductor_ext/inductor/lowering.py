"""Turns Inductor's schedule into a Program. A line that is not understood is an error, never skipped."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.virtualized import V
from torch._prims import rng_prims
from torch.fx.experimental.symbolic_shapes import CallMethodKey, ConvertIntKey, DivideByKey, resolve_unbacked_bindings

from ..codegen import expr
from ..codegen import program as p
from ..codegen.dtypes import DTYPES
from ..codegen.lifetimes import is_library_op
from ..errors import FallbackError, FallbackReason
from . import blocks, generators, ops
from .history import History
from .schedule import MixOrderFinish, Schedule, ZeroFill, blame
from .scope import Builder, Scope, exact, opaque, unbox
from .values import device_code

aten = torch.ops.aten

# Lines with nothing to add. The planner finds last uses itself, each step names its device, layouts are checked by
# Expect steps, sizes are substituted where they are used, and a division by zero raises when it is evaluated.
_IMPLIED = {
    *("CommentLine", "LineContext", "NullLine", "KernelDefinitionLine", "FreeLine", "FreeIfNotReusedLine"),
    *("EnterDeviceContextManagerLine", "ExitDeviceContextManagerLine", "SymbolicCallArgLine", "AssertDivByZeroLine"),
    *("SizeAssertLine", "AssertSizeStrideLine", "GroupedAssertSizeStrideLine", "AssertAlignmentLine"),
}
# Lines that only an extern node writes. The node is translated once, from its own fields, and stands for them all.
_EXTERN = {
    *("str", "ExternKernelAllocLine", "ExternKernelOutLine", "ExternKernelMultiOutLine", "MultiOutputLine"),
    *("IndexPutFallbackLine", "ScatterFallbackLine", "DynamicScalarLine", "UnbackedSymbolDefsLine", "ScalarAssertLine"),
    *("EnterSubgraphLine", "ExitSubgraphLine"),
}
_CALLS = (
    *(ir.ExternKernelAlloc, ir.ExternKernelOut, ir.ScatterFallback, ir.IndexPutFallback, ir.InplaceCopyFallback),
    *(ir.InplaceBernoulliFallback, ir.MutatingFirstArgExternKernel),
)


class Lowered(NamedTuple):
    program: p.Program
    constants: tuple[torch.Tensor, ...]  # the Program's last inputs
    overwritten: tuple[int, ...]  # the inputs that were donated, and whose memory the Program reuses


class Signature(NamedTuple):
    kind: str
    stable: Collection[int] = ()  # the graph's inputs that are parameters
    weights: Mapping[int, bool] = {}  # the Program's inputs that only blocks see, and whether each is a parameter


def lower(schedule: Schedule, signature: Signature) -> Lowered:
    lowered = _lower(builder := Builder(), schedule, signature)
    if not builder.trials:
        return lowered
    from . import tuning

    tuning.settle(builder)
    return _lower(Builder(), schedule, signature)


def _lower(builder: Builder, schedule: Schedule, signature: Signature) -> Lowered:
    graph, (name, stable, weights) = schedule.graph, signature
    lowering = _Lowering(builder, schedule)
    inputs = lowering.take_inputs(stable)
    for place, is_parameter in sorted(weights.items()):
        inputs.insert(place, builder.storage(f"weight{place}", p.Origin.INPUT, stable=is_parameter))
    prologue, builder.steps = builder.steps, []
    lowering.run()
    outputs: list[Any] = []
    for value in map(lowering.scope.value, graph.graph_outputs):
        repeated = isinstance(value, p.View) and value in outputs
        outputs.append(p.Literal("earlier_output", outputs.index(value)) if repeated else value)
    for view in builder.constants.values():
        if builder.storages[view.storage].device >= 0:
            prologue.append(p.Expect(view, "a constant", aligned=True))
    steps = _without_idle_expects((*prologue, *lowering.early_reads, *builder.steps), tuple(outputs))
    copy_kernels = {}
    for device, wait in lowering.copy_kernels.items():
        kernel = wait()
        builder.kernels[kernel.name], copy_kernels[device] = kernel, kernel.name
    inputs += [view.storage for view in builder.constants.values()]
    program = p.Program(
        name, tuple(inputs), builder.storages, builder.kernels, steps, tuple(outputs), builder.hints, copy_kernels
    )
    overwritten = tuple(index for index, each in enumerate(inputs) if each in builder.reused)
    return Lowered(program, tuple(builder.constants), overwritten)


def _without_idle_expects(steps: tuple[p.Step, ...], outputs: tuple[Any, ...]) -> tuple[p.Step, ...]:
    """Fake tensors misdescribe some results that are only handed on, such as attention's seed. They go unchecked."""
    others = [step for step in p.walk(steps) if not isinstance(step, p.Expect) and not p.bodies(step)]
    views = p.views_in((*others, outputs))
    needed = {view.storage for view in views if not view.whole}
    returned = {view.storage for view in p.views_in(outputs)}
    described = (step for step in others if not (isinstance(step, p.Op) and "unique" in step.name))
    made = {name for step in described for name in p.bound_by(step)}

    def keep(step: p.Step) -> bool:
        if not isinstance(step, p.Expect) or step.view.storage in needed:
            return True
        view = step.view
        return view.storage in returned & made and bool(view.sizes) and "float" in view.dtype

    def prune(body: tuple[p.Step, ...]) -> tuple[p.Step, ...]:
        return tuple(p.map_bodies(step, prune) for step in body if keep(step))

    return prune(steps)


class _Lowering:
    def __init__(self, builder: Builder, schedule: Schedule, outer: "_Lowering | None" = None) -> None:
        self.builder = builder
        self.schedule = schedule
        self.graph = schedule.graph
        self.scope: Scope = Scope(builder, self.graph, outer.scope if outer else None)
        self.emit = self.scope.emit
        self.early_reads: list[p.Step] = outer.early_reads if outer else []
        self.copy_kernels: dict[int, Any] = outer.copy_kernels if outer else {}
        self.unchanging: set[str] = outer.unchanging if outer else set()  # inputs that the graph does not mutate
        self.items: dict[str, sympy.Symbol] = {}

    def take_inputs(self, stable: Collection[int]) -> list[str]:
        graph, scope = self.graph, self.scope
        names = graph.graph_input_names
        values = [_formal(graph, name) for name in names]
        for name, value in zip(names, values, strict=True):
            source = p.View(name, whole=True)
            if isinstance(value, ir.Buffer):
                for what, parts in (("size", value.get_size()), ("stride", value.get_stride())):
                    for dim, part in enumerate(parts):
                        if isinstance(part, sympy.Symbol) and part.name not in scope.symbols:
                            self.emit(p.Read(scope.define(part), source, what, dim))
            elif isinstance(value, sympy.Symbol) and value.name not in scope.symbols and not scope.is_ragged(value):
                self.emit(p.Read(scope.define(value), source, "item"))
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            if not isinstance(value, ir.Buffer):
                self.builder.storage(name, p.Origin.INPUT)
                continue
            view = scope.views[name] = scope.laid_out(name, value.get_layout(), whole=True)
            self.builder.storage(name, p.Origin.INPUT, device_code(value.get_device()), view.nbytes, index in stable)
            mutated = name in graph.mutated_inputs or name in graph.mutated_buffers
            self.unchanging.update(() if mutated or isinstance(value, ir.DonatedBuffer) else (name,))
            self._emit_expect(view, f"input {index}", value, mutated)
        return list(names)

    def _assumed_aligned(self, buffer: Any) -> bool:
        return buffer.get_device().type == "cuda" and buffer.get_name() not in self.graph.unaligned_buffers

    def _emit_expect(self, view: p.View, label: str, buffer: Any, write_back: bool = False) -> None:
        aligned = self._assumed_aligned(buffer)
        self.builder.unaligned.update(() if aligned else (view.storage,))
        self.emit(p.Expect(view, label, aligned, write_back))

    def run(self) -> None:
        done: Any = None
        for line, scheduler_node in self.schedule.lines:
            kind = type(line).__name__
            node = getattr(scheduler_node, "node", None)
            try:
                if kind in _EXTERN and isinstance(node, ir.ExternKernel):
                    if node is not done:
                        self._extern(done := node)
                elif isinstance(line, MixOrderFinish):
                    if line is not done:
                        self._finish_mix_order(done := line)
                elif kind not in _IMPLIED:
                    self._line(kind, line)
            except FallbackError as error:
                reason, detail, source = error.fallback
                raise FallbackError(reason, detail, source or blame(scheduler_node)) from None

    def _line(self, kind: str, line: Any) -> None:
        scope = self.scope
        if kind == "AllocateLine" and not line.comm_buffer:
            if line.node.get_name() not in self.graph.removed_buffers:
                self._declare(line.node)
        elif kind == "ReuseLine":
            if line.node.get_name() not in self.graph.removed_buffers:
                old = scope.named(line.node.get_name())
                self.builder.reused.add(old.storage)
                scope.views[line.reused_as.get_name()] = scope.laid_out(
                    old.storage, line.reused_as.get_layout(), old.offset
                )
        elif kind == "ReinterpretLine":
            if line.reused_as.get_name() not in self.graph.removed_buffers:
                scope.views[line.reused_as.get_name()] = scope.view(line.layout.view)
        elif kind == "KernelCallLine":
            self._launch(line)
        elif isinstance(line, ZeroFill):
            self._op(aten.zero_.default, [scope.named(line.workspace)])
        else:
            raise FallbackError(FallbackReason.STEP, f"Inductor's schedule has a line of type {kind}: {line!s:.80}")

    def _declare(self, buffer: Any) -> p.View:
        scope, layout = self.scope, buffer.get_layout()
        view = scope.laid_out("", layout)
        padded = (
            view.sizes
            if isinstance(buffer, WorkspaceArg)
            else map(scope.number, self.graph.get_allocation_size(buffer))
        )
        nbytes = expr.simplest(expr.span(padded, view.strides) * DTYPES[view.dtype].itemsize)
        device = p.PINNED if layout.is_pinned else device_code(layout.device)
        name = self.builder.storage(buffer.get_name(), p.Origin.BUFFER, device, nbytes)
        view = scope.views[buffer.get_name()] = dataclasses.replace(view, storage=name)
        self.emit(p.Declare(name))
        return view

    def _op(self, target: Any, args: Sequence[Any], kwargs: Any = None, results: Sequence[p.Result] = ()) -> None:
        step = ops.call(self.scope, target, args, kwargs or {}, results)
        self.emit(step)
        if is_library_op(step):
            device = self.builder.storages[p.views_in(step)[0].storage].device
            if device >= 0 and device not in self.copy_kernels:
                from .triton_kernels import start_copy_kernel

                self.copy_kernels[device] = start_copy_kernel(device)

    def _launch(self, line: Any) -> None:
        kernel = self.schedule.kernels.get(line.kernel_name)
        if kernel is None or isinstance(kernel, FallbackError):
            raise kernel or FallbackError(FallbackReason.KERNEL, f"{line.kernel_name} is chosen at run time")
        scope = self.scope
        if isinstance(kernel, p.CpuKernel):
            self.builder.kernels[kernel.name] = kernel
            args = (
                exact(scope.named(arg)) if param.type == "ptr" else scope.number_named(arg)
                for param, arg in zip(kernel.params, line.call_args, strict=True)
            )
            self.emit(p.Launch(kernel.name, tuple(args)))
            return
        given = list(line.raw_args or line.call_args)
        names = kernel.argument_names
        if line.raw_keys:  # a user's kernel: by keyword, in any order, then the grid
            named = [key for key in line.raw_keys if key]
            names = named + names[len(names) - (len(given) - len(named)) :]
        if len(names) != len(given):
            raise FallbackError(FallbackReason.KERNEL, f"the grid of {kernel.name} is computed in Python")
        signature = kernel.tuner.triton_meta["signature"]
        values = {
            name: self._kernel_argument(arg, signature.get(name, "")) for name, arg in zip(names, given, strict=True)
        }
        self.emit(kernel.launch(values, self.builder))

    def _kernel_argument(self, arg: Any, kind: str) -> Any:
        scope, arg = self.scope, unbox(arg)
        if isinstance(arg, ir.TMADescriptorStable):
            return p.TensorMap(exact(scope.view(arg.tensor)), tuple(map(int, arg.block_shape)), 0, 0)
        if not isinstance(arg, str | ir.Buffer | ir.ReinterpretView):
            return None if arg is None else scope.number(arg)
        view = scope.named(arg) if isinstance(arg, str) else scope.view(arg)
        if kind not in p.SCALAR_TYPES:
            return exact(view)
        # A 0-dim CPU tensor, passed by value. Reading it before the first step keeps the launches in one run.
        early = view.storage in self.unchanging and view.whole
        if early and view.storage in self.items:
            return self.items[view.storage]
        item = self.items[view.storage] = self.builder.symbol("item", 1.0 if kind.startswith("fp") else 1)
        (self.early_reads if early else self.builder.steps).append(p.Read(item, opaque(view), "item"))
        return item

    def _finish_mix_order(self, finish: MixOrderFinish) -> None:
        scope, kernel = self.scope, finish.kernel
        rows, columns = scope.number(kernel.numels["x"]), scope.number(kernel.numels["r0_"])
        splits = expr.apply("floordiv", rows + kernel.rsplit_size - 1, kernel.rsplit_size)
        workspace = scope.named(finish.workspace)
        for index, partial in enumerate(kernel.saved_partial_accumulate):
            name = finish.target(partial.buffer_name)
            if name in self.graph.removed_buffers:
                continue
            offset = expr.simplest(workspace.offset + index * splits * columns * 4)
            partials = p.View(workspace.storage, "float32", (splits, columns), (columns, 1), offset)
            buffer = self.graph.get_buffer(name)
            if name in scope.views or isinstance(buffer.get_layout(), ir.NonOwningLayout):
                target = scope.views[name] = scope.views.get(name) or scope.view(buffer.get_layout().view)
            else:
                target = self._declare(buffer)
            reduce = {"sum": aten.sum, "max": aten.amax, "min": aten.amin, "prod": aten.prod}[partial.reduction_type]
            strides = tuple(map(scope.number, ir.FlexibleLayout.contiguous_strides(buffer.get_size())))
            if partial.reduction_type == "sum" and target.strides == strides and "float8" not in target.dtype:
                from .triton_kernels import column_sums

                flat = p.View(target.storage, target.dtype, (columns,), (1,), target.offset)
                self.emit(column_sums(flat, partials, self.builder))
                continue
            device = self.builder.storages[workspace.storage].device
            total = self.builder.storage(f"{name}_total", p.Origin.BUFFER, device, expr.simplest(columns * 4))
            self.emit(p.Declare(total))
            self._op(reduce, [partials, 0], {"out": p.View(total, "float32", (columns,), (1,))})
            self._op(aten.copy_.default, [target, p.View(total, "float32", target.sizes, strides)])

    def _extern(self, node: Any) -> None:
        scope = self.scope
        kind = type(node).__name__
        if isinstance(node, ir.MultiOutput | ir.TMADescriptorStable):
            return  # bound by the step that made it, or encoded at the launch that takes it
        if blocks.is_call(node.op_overload):
            self._block(node)
        elif isinstance(node, _CALLS):
            self._call(node)
        elif kind in ("Conditional", "Switch"):
            self._branch(node)
        elif isinstance(node, ir.WhileLoop):
            self._loop(node)
        elif isinstance(node, ir.InvokeSubgraph):
            outputs = self._inline(node.subgraph, node.inputs)
            scope.views.update((each.get_name(), outputs[each.indices[0][1]]) for each in _tensors_of(node))
        elif isinstance(node, ir.DynamicScalar):
            self._read(node.sym, opaque(scope.view(node.inputs[0])), node.keypath)
        elif isinstance(node, ir.AssertScalar):
            self.emit(p.Check(scope.number(node.scalar), node.msg))
        elif isinstance(node, ir.DynamicSelectStorageOffset):
            index, size = scope.number(node.index), scope.number(node.size)
            index = _clamped(index, size) if node.clamp else _wrapped(index, size)
            offset = scope.number(node.base_offset) + scope.number(node.base_dim_stride) * index
            self.emit(p.Let(scope.define(node.unbacked_offset_symbol), expr.simplest(offset)))
        elif isinstance(node, ir.DynamicSliceSize):
            start, end = (_clamped(scope.number(each), scope.number(node.size)) for each in (node.start, node.end))
            step = scope.number(node.step)
            length = expr.apply("max", 0, expr.apply("floordiv", end - start + step - 1, step))
            self.emit(p.Let(scope.define(node.unbacked_size_symbol), length))
        else:
            raise FallbackError(FallbackReason.STEP, f"Inductor's schedule has a node of type {kind}")

    def _read(self, symbol: sympy.Symbol, source: p.View, path: Sequence[Any]) -> None:
        """Defines a data-dependent symbol. `path` is torch's way from a value to it."""
        what, dim = "item", 0
        if path and isinstance(path[0], CallMethodKey):
            what = path[0].name.removeprefix("storage_")
            dim, path = (path[1].idx, path[2:]) if what in ("size", "stride") else (0, path[1:])
        if what not in ("item", "size", "stride", "offset") or not all(
            isinstance(k, ConvertIntKey | DivideByKey) for k in path
        ):
            raise FallbackError(FallbackReason.EXPRESSION, f"{symbol} is found by {what} and {path}")
        value = read = self.scope.define(symbol)
        self.emit(p.Read(read, source, what, dim))
        for key in path:
            if isinstance(key, DivideByKey):
                divisor = self.scope.number(key.divisor)
                self.emit(
                    p.Check(
                        expr.apply("eq", expr.apply("mod", value, divisor), 0),
                        f"{symbol} is not a multiple of {divisor}",
                    )
                )
                value = expr.apply("floordiv", value, divisor)
        self.scope.assign(symbol, value)

    def _results(self, node: Any) -> dict[tuple[int, ...], tuple[str, Any]]:
        """A storage for each value that a node returns, with the buffer that describes it if it is a tensor."""
        found: dict[tuple[int, ...], tuple[str, Any]] = {}
        for path, buffer in _described(node).items():
            if not buffer.should_allocate():
                found[path] = (
                    self.builder.storage(buffer.get_name(), p.Origin.RESULT, device_code(buffer.get_device())),
                    buffer,
                )
        for _, path, _ in self._bindings(node):
            if path not in found:
                found[path] = self.builder.storage(node.get_name(), p.Origin.RESULT), None
        return found

    def _bindings(self, node: Any) -> Iterator[tuple[sympy.Symbol, tuple[int, ...], Sequence[Any]]]:
        bindings = resolve_unbacked_bindings(self.graph.sizevars.shape_env, getattr(node, "unbacked_bindings", None))
        for symbol, keys in (bindings or {}).items():
            depth = next((n for n, key in enumerate(keys) if not hasattr(key, "idx")), len(keys))
            yield symbol, tuple(key.idx for key in keys[:depth]), keys[depth:]

    def _adopt(self, node: Any, results: dict[tuple[int, ...], tuple[str, Any]], label: str) -> None:
        for symbol, path, rest in self._bindings(node):
            self._read(symbol, p.View(results[path][0], whole=True), rest)
        for storage, buffer in results.values():
            if buffer is not None and buffer.get_name() not in self.graph.removed_buffers:
                self.scope.views[buffer.get_name()] = self._expect(storage, buffer, label)

    def _expect(self, storage: str, buffer: Any, label: str) -> p.View:
        view = self.scope.laid_out(storage, buffer.get_layout(), whole=True)
        self.builder.storages[storage] = dataclasses.replace(self.builder.storages[storage], nbytes=view.nbytes)
        self._emit_expect(view, label, buffer)
        return view

    def _call(self, node: Any) -> None:
        target, args, kwargs = ops.signature(self.scope, node)
        results = self._results(node)
        storages, after = {path: storage for path, (storage, _) in results.items()}, []
        if target is rng_prims.run_and_save_rng_state:
            device, (target, *args) = _drawn_on(results), args
            if state := storages.pop((0,), None):
                self._op(generators.GET, [device], results=[p.Result(state)])
            storages = {path[1:]: storage for path, storage in storages.items()}
        elif target is rng_prims.run_with_rng_state:
            device, (given, target, *args) = _drawn_on(results), args
            state = self.builder.storage("random_state", p.Origin.RESULT)
            self._op(generators.GET, [device], results=[p.Result(state)])
            self._op(generators.SET, [given, device])
            after = [p.View(state, whole=True), device]
        several = len(target._schema.returns) > 1 if hasattr(target, "_schema") else True
        places = [p.Result(storage, *(path if several else (0, *path))) for path, storage in storages.items()]
        self._op(target, args, kwargs, places)
        if after:
            self._op(generators.SET, after)
        self._adopt(node, results, f"a result of {target}")

    @contextlib.contextmanager
    def _body(self) -> Iterator[list[p.Step]]:
        outer, self.builder.steps = self.builder.steps, []
        yield self.builder.steps
        self.builder.steps = outer

    def _fitted(self, view: p.View, buffer: Any, owner: "_Lowering") -> p.View:
        """The view, or a copy of it, with the strides and alignment that the owner's kernels assume of `buffer`."""
        wanted = self.scope.laid_out(view.storage, buffer.get_layout())
        axes = zip(wanted.sizes, view.strides, wanted.strides, strict=True)
        aligned = view.storage not in self.builder.unaligned and expr.round_up(view.offset, 16) == view.offset
        if all(size == 1 or ours == theirs for size, ours, theirs in axes) and (
            aligned or not owner._assumed_aligned(buffer)
        ):
            return view
        device = self.builder.storages[view.storage].device
        copy = dataclasses.replace(
            wanted, storage=self.builder.storage("fitted", p.Origin.BUFFER, device, wanted.nbytes)
        )
        self.emit(p.Declare(copy.storage))
        sizes = tuple(1 if stride == 0 else size for size, stride in zip(copy.sizes, copy.strides, strict=True))
        self._op(aten.copy_.default, [dataclasses.replace(exact(each), sizes=sizes) for each in (copy, view)])
        return copy

    def _weight(self, place: int, formal: Any) -> p.View:
        builder, name = self.builder, f"weight{place}"
        view = self.scope.laid_out(name, formal.get_layout(), whole=True)
        if name not in self.unchanging:
            self.unchanging.add(name)
            device = device_code(formal.get_device())
            builder.storages[name] = dataclasses.replace(builder.storages[name], device=device, nbytes=view.nbytes)
            self._emit_expect(view, f"input {place}", formal)
            self.early_reads.append(builder.steps.pop())
        return view

    def _block(self, node: Any) -> None:
        key, _, *groups = ops.signature(self.scope, node)[1]
        inner = _Lowering(self.builder, self.schedule.blocks[key], self)
        operands, copied = [], []
        for name, operand in zip(inner.graph.graph_input_names, blocks.find(key).merged(*groups), strict=True):
            if isinstance(formal := _formal(inner.graph, name), ir.Buffer):
                given = inner._weight(operand, formal) if isinstance(operand, int) else self.scope.view(operand)
                operand = self._fitted(given, formal, inner)
                if operand is not given and name in {*inner.graph.mutated_inputs, *inner.graph.mutated_buffers}:
                    copied.append([given, operand])
            operands.append(operand)
        outputs = self._run_inner(inner, operands)
        for pair in copied:
            self._op(aten.copy_.default, pair)
        for path, buffer in _described(node).items():
            self.scope.views[buffer.get_name()] = self._fitted(outputs[path[0] if path else 0], buffer, self)

    def _inline(self, subgraph: Any, operands: Sequence[Any]) -> list[Any]:
        return self._run_inner(_Lowering(self.builder, self.schedule.subgraphs[subgraph.graph.name], self), operands)

    def _run_inner(self, inner: "_Lowering", operands: Sequence[Any]) -> list[Any]:
        """Lowers another graph in place, on operands that are Inductor's nodes or the Program's values."""
        for name, operand in zip(inner.graph.graph_input_names, operands, strict=True):
            formal = _formal(inner.graph, name)
            if isinstance(formal, sympy.Symbol):
                inner.scope.assign(
                    formal, operand.value if isinstance(operand, p.Literal) else self.scope.number(operand)
                )
            elif isinstance(formal, ir.Buffer):
                view = inner.scope.views[name] = operand if isinstance(operand, p.View) else self.scope.view(operand)
                for part, value in zip(
                    (*formal.get_size(), *formal.get_stride()), (*view.sizes, *view.strides), strict=True
                ):
                    if isinstance(part, sympy.Symbol):
                        inner.scope.assign(part, value)
        with V.set_graph_handler(inner.graph):
            inner.run()
        tensors = ir.Buffer | ir.ReinterpretView
        return [
            (inner.scope.view if isinstance(unbox(each), tensors) else inner.scope.value)(each)
            for each in inner.graph.graph_outputs
        ]

    def _truth(self, value: Any) -> expr.Expr:
        if not isinstance(value, p.View):
            return value.value if isinstance(value, p.Literal) else value
        item = self.builder.symbol("item", 1)
        self.emit(p.Read(item, opaque(value), "item"))
        return item

    def _branch(self, node: Any) -> None:
        is_switch = hasattr(node, "branches")
        selector = self._truth(self.scope.value(node.selector if is_switch else node.predicate))
        results = self._results(node)
        bodies = []
        for subgraph in node.branches if is_switch else (node.false_subgraph, node.true_subgraph):
            with self._body() as body:
                outputs = p.map_views(tuple(self._inline(subgraph, node.operands)), opaque)
                self.emit(
                    p.Bind(
                        tuple(storage for storage, _ in results.values()), tuple(outputs[path[0]] for path in results)
                    )
                )
            bodies.append(tuple(body))
        self.emit(p.Branch(selector, tuple(bodies)))
        self._adopt(node, results, "a result of torch.cond")

    def _loop(self, node: Any) -> None:
        scope = self.scope
        mutated = {name for each in node.mutation_outputs for name in each.get_mutation_names()}
        carried: list[str] = []
        layouts: list[p.View | None] = []
        for each in node.carried_inputs:
            start = scope.value(each)
            if isinstance(start, p.View):
                source = scope.view(each)
                device = self.builder.storages[source.storage].device
                carried.append(self.builder.storage("carried", p.Origin.RESULT, device, source.nbytes))
                layouts.append(dataclasses.replace(source, storage=carried[-1], offset=0, whole=True))
                if each.get_name() in mutated:
                    layouts[-1] = source
                    self.emit(p.Bind((carried[-1],), (start,)))
                else:  # copied, so that a loop of no rounds returns no alias
                    self._op(aten.clone.default, [source], results=[p.Result(carried[-1])])
            else:
                carried.append(self.builder.storage("carried", p.Origin.RESULT))
                layouts.append(None)
                self.emit(p.Bind((carried[-1],), (start,)))
        history = (
            History(scope, self._op, [scope.view(each) for each in node.carried_inputs]) if node.stack_output else None
        )
        rebound = [n for n, layout in enumerate(layouts) if layout is None or layout.storage == carried[n]]
        with self._body() as test:
            for layout in filter(None, (layouts[n] for n in rebound)):
                is_on_gpu = self.builder.storages[layout.storage].device >= 0
                self.emit(p.Expect(layout, "a value carried by while_loop", is_on_gpu))
            state = [
                layout or p.Literal("int", self._truth(p.View(storage, whole=True)))
                for storage, layout in zip(carried, layouts, strict=True)
            ]
            condition = self._truth(self._inline(node.cond_subgraph, [*state, *node.additional_inputs])[0])
        with self._body() as body:
            outputs = self._inline(node.body_subgraph, [*state, *node.additional_inputs])
            if history:
                history.append(outputs)
            self.emit(
                p.Bind(tuple(carried[n] for n in rebound), p.map_views(tuple(outputs[n] for n in rebound), opaque))
            )
        self.emit(p.Loop(tuple(test), condition, tuple(body)))
        finals = history.stacks() if history else carried
        results = {path: (finals[path[0]], buffer) for path, (_, buffer) in self._results(node).items()}
        self._adopt(node, results, "a result of while_loop")


def _drawn_on(results: Mapping[Any, tuple[str, Any]]) -> torch.device:
    """A generator's state, and attention's seed, may be on the CPU while the op runs on a GPU."""
    devices = [buffer.get_device() for _, buffer in results.values() if buffer is not None]
    return max(devices, key=device_code)


def _formal(graph: Any, name: str) -> Any:
    return unbox(graph.graph_inputs_original.get(name, graph.graph_inputs.get(name)))


def _tensors_of(node: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(list(getattr(node, "outputs", None) or ()))
    return [each for each in map(unbox, leaves) if isinstance(each, ir.MultiOutput)]


def _described(node: Any) -> dict[tuple[int, ...], Any]:
    """The buffer of each tensor that a node returns, by its place among the results."""
    if isinstance(node.layout, ir.Layout) and not node.should_allocate():
        return {(): node}
    return {tuple(index for _, index in each.indices): each for each in _tensors_of(node)}


def _wrapped(index: expr.Expr, size: expr.Expr) -> expr.Expr:
    return expr.apply("select", expr.apply("lt", index, 0), index + size, index)


def _clamped(index: expr.Expr, size: expr.Expr) -> expr.Expr:
    return expr.apply("max", 0, expr.apply("min", size, _wrapped(index, size)))
