"""Compiles an exported program, ahead of time, to a Program that checks its own inputs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext
from torch._inductor import config, lowering
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..codegen import expr
from ..codegen import program as p
from ..codegen.lifetimes import is_library_op
from ..errors import OptionError, PackageError
from ..overrides.selection import Selector
from ..report import Report
from . import calling, cpu_kernels, exported, fastest, repairs, shortcuts, sizes, targets
from .builtin import templates
from .compile import trace
from .graphs import GraphCompiler, Printed
from .lowering import Signature
from .request import Request

aten = torch.ops.aten
_THREADS = 8  # a guess at the machine that will run a package


class Compiled(NamedTuple):
    printed: Printed
    mutated: set[int]  # among the user's tensors
    overrides: list[str]
    cpu_features: list[str]
    linked: list[Any]


def _size_checks(model: exported.Restated, inputs: Sequence[str]) -> tuple[list[p.Step], dict[str, Any]]:
    """Steps that find each dynamic size from the inputs, and check all of their sizes. Also the sizes, by name."""
    steps: list[p.Step] = []
    known: dict[str, Any] = {}
    dims: list[tuple[str, Any, sympy.Symbol]] = []
    limits: tuple[expr.Expr, ...]
    for storage, (name, tensor) in zip(inputs, model.tensors, strict=False):
        for dim, size in enumerate(tensor.shape):
            found = expr.symbol(f"size{len(dims)}")
            steps.append(p.Read(found, p.View(storage, whole=True), "size", dim))
            dims.append((f"input {name}: dimension {dim}", size if isinstance(size, int) else size.node._expr, found))
    origins: dict[sympy.Symbol, str] = {}
    for label, size, found in sorted(dims, key=lambda each: not isinstance(each[1], sympy.Symbol)):
        symbols = expr.symbols_of([size])
        if len(unknown := symbols - origins.keys()) == 1:
            (symbol,) = unknown
            step, base = int(size.coeff(symbol)), size.subs(symbol, 0)
            low, high = model.ranges[symbol]
            rest = sizes.convert(base, lambda each: known[each.name])
            known[symbol.name], origins[symbol] = (
                found if size == symbol else expr.apply("floordiv", found - rest, step),
                label,
            )
            least = step * low + rest
            fits = expr.apply("ge", found, least) * expr.apply("eq", expr.apply("mod", found - rest, step), 0)
            limits, wanted = (least,), "at least {}"
            if high is not None:
                limits, wanted = (least, step * high + rest), "from {} to {}"
                fits *= expr.apply("le", found, limits[1])
            wanted += f", in steps of {step}" * (step != 1)
        else:
            limits = (sizes.convert(size, lambda each: known[each.name]),)
            source = " and ".join(sorted(origins[each].replace(":", ",") for each in symbols))
            fits, wanted = expr.apply("eq", found, limits[0]), "{}" + f", to go with {source}" * bool(source)
        steps.append(p.Check(fits, f"{label} should be {wanted}, but is {{}}", (*limits, found)))
    for guard in dict.fromkeys(each.expr for each in model.mode.shape_env.guards):
        if guard.free_symbols and guard.free_symbols <= origins.keys():
            named = sorted(guard.free_symbols, key=str)
            found_text = ", ".join(f"{each} ({origins[each]}) is {{}}" for each in named)
            message = f"the package was built for sizes with {guard}, but {found_text}"
            condition = sizes.convert(guard, lambda each: known[each.name])
            steps.append(p.Check(condition, message, tuple(known[each.name] for each in named)))
    return steps, known


def _checked(program: p.Program, model: exported.Restated) -> p.Program:
    """The Program without its size inputs. Library ops stay out of its recordings, for want of a memory pool."""
    count = len(model.sizes)
    checks, known = _size_checks(model, program.inputs[count:])
    given = {storage: size.node._expr.name for storage, size in zip(program.inputs, model.sizes.values(), strict=False)}

    def changed(step: p.Step) -> p.Step:
        if isinstance(step, p.Read) and step.source.storage in given:
            return p.Let(step.symbol, known[given[step.source.storage]])
        if isinstance(step, p.Op) and is_library_op(step) and program.gpus:
            return dataclasses.replace(step, kind=p.OpKind.NATIVE)
        return p.map_bodies(step, lambda body: tuple(map(changed, body)))

    hints = [size if isinstance(size, int) else size.node.hint for _, tensor in model.tensors for size in tensor.shape]
    reads = (step.symbol for step in checks if isinstance(step, p.Read))
    return dataclasses.replace(
        program,
        inputs=program.inputs[count:],
        steps=(*checks, *map(changed, program.steps)),
        kernels={name: each for name, each in program.kernels.items() if name not in program.copy_kernels.values()},
        copy_kernels={},
        hints={**program.hints, **dict(zip(reads, hints, strict=True))},
    )


def _bias_apart(product: Any) -> Any:
    def lowered(bias: Any, a: Any, b: Any, *, alpha: Any = 1, beta: Any = 1, **more: Any) -> Any:
        table = lowering.lowerings
        result = table[product](a, b) if alpha == 1 else table[aten.mul](table[product](a, b), alpha)
        return table[aten.add](result, bias, alpha=beta) if beta else result

    return lowered


@contextlib.contextmanager
def _without_libraries(target: targets.Target, standalone: bool) -> Iterator[None]:
    """torch chooses an attention kernel for the GPU at hand, and a standalone package has only plain products."""
    lacking = {"attention"} if standalone or target.is_absent_gpu else set()
    with contextlib.ExitStack() as stack:
        if standalone:
            lacking |= {"convolution", "matmul"} if target.is_amd else {"convolution"}
            apart = {aten.addmm.default: _bias_apart(aten.mm), aten.baddbmm.default: _bias_apart(aten.bmm)}
            stack.enter_context(repairs.lowered_by(apart))
        if lacking:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(config.patch(pattern_matcher=False))  # which would put attention together again
        stack.callback(templates.lacking.reset, templates.lacking.set(frozenset(lacking)))
        yield


def _parallel_only_if_large() -> contextlib.AbstractContextManager[Any]:
    """With the number of threads unknown, Inductor would start them for the smallest loop."""
    decide = config.patch({"cpp.dynamic_threads": False})(CppKernel.decide_parallel_depth)
    return mock.patch.object(CppKernel, "decide_parallel_depth", lambda self, depth, _: decide(self, depth, _THREADS))


@contextlib.contextmanager
def building_for(target: targets.Target) -> Iterator[None]:
    with compile_lock, targets.pretending(target.name) if target.is_absent_gpu else contextlib.nullcontext():
        yield


def compile_model(
    model: exported.Restated, given: Mapping[str, Any], target: targets.Target, standalone: bool
) -> Compiled:
    request = Request(None, {**given, "strict": True}, frozenset({"cuda" if target.is_gpu else "cpu"}))
    state = request.state()
    if fastest.is_asked_for(state):
        raise OptionError("a package is not timed: find the fastest with explain, and name it in override_order")
    selector = Selector(state)
    found: list[Any] = []
    request.start(selector)
    compiler = GraphCompiler(selector, Report(), portable=True)

    def keep(graph: Any, inputs: Sequence[Any], weights: Mapping[int, bool], **kwargs: Any) -> Any:
        meta, places = TracingContext.get().fw_metadata, [n for n in range(len(model.examples)) if n not in weights]
        if len(inputs) != len(places) or meta.num_mutated_inp_runtime_indices or not kwargs.get("is_inference"):
            raise PackageError("a package cannot change an input's shape or storage, or compute gradients")
        mutated = {
            place - len(model.sizes) for place, info in zip(places, meta.input_info, strict=True) if info.mutates_data
        }
        signature = Signature("model", (), weights)
        found[:] = compiler.printed(graph, inputs, kwargs, signature, lambda program: _checked(program, model)), mutated
        return MockFXGraphCacheOutput()

    # mkldnn's packed weights are made at the first call, and could not be replaced.
    patches = {**request.patches(state), "cpp.dynamic_threads": True, "freezing": False}
    with (
        calling.as_dynamo_compiles(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch._C._DisableAutocast(),
        torch._dynamo.utils.get_metrics_context(),
        torch._guards.tracing(TracingContext(model.mode)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        shortcuts.applied(),
        _parallel_only_if_large(),
        target.vector_unit() as features,
        _without_libraries(target, standalone),
        exported.conditions_hold_throughout(selector, model.mode.shape_env),
    ):
        if not target.is_gpu:
            with config.patch(patches):
                cpu_kernels.Objects(portable=True).header()
        trace(model.graph, model.examples, selector, patches, keep)
    printed, mutated = found
    winners = sorted({each.winner for each in selector.decisions} - {"inductor"})
    features = features if printed.lowered.program.cpu_kernels else []
    return Compiled(printed, mutated, winners, features, printed.objects.linked())
