"""Where overrides enter a graph that AOTAutograd traces.

A call is met above autograd, before it is decomposed or made functional. That reaches composite, in-place, backward
and custom ops alike. Ops that only a decomposition produces are met afterwards, in the joint graph.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from ..overrides.registry import Override, is_pattern
from ..overrides.selection import OWN_LOWERING, Selector
from . import substitution
from .repairs import strides
from .retracing import replace
from .schedule import source_line
from .values import tensors_in

_KEYS = [getattr(DispatchKey, f"Autograd{device}") for device in ("CPU", "CUDA", "XPU", "MPS", "HPU")]
_SETTLED = "inductor_ext_settled"  # in a node's meta: the ops that are not to be looked at again there
_EVERYTHING = "*"

active: contextvars.ContextVar["Interceptor"] = contextvars.ContextVar("interceptor")


class Interceptor(CustomGraphPass):
    def __init__(self, selector: Selector, before: Any = None, *, eager: bool = False) -> None:
        self.selector = selector
        self.before = before  # the user's own joint pass
        self.eager = eager  # on real tensors, with no trace
        self.tracing = True
        self.node: Node | None = None  # the one that an override is being found for, once the graph is whole
        self.busy: list[Any] = []  # the ops whose overrides are being traced

    def uuid(self) -> Any:
        """The selector is in the cache's tag."""
        return (
            self.before.uuid() if isinstance(self.before, CustomGraphPass) else None if self.before else "inductor_ext"
        )

    def __deepcopy__(self, memo: Any) -> "Interceptor":
        return self

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The hooks are the Python dispatcher's, which only a compiling thread consults."""
        token = active.set(self)
        with contextlib.ExitStack() as stack:
            stack.callback(active.reset, token)
            for op in self.selector.targets(lambda entry: not entry.late):
                if not is_pattern(op):
                    stack.callback(_restore, op, dict(op.py_kernels))
                    usual = {
                        key: op.py_kernels.get(final := torch._ops.resolve_key(op, key), final)
                        for key in _KEYS
                        if _has_kernel(op, key)
                    }
                    op.py_kernels.update(
                        {key: functools.partial(self._hook, op, kernel) for key, kernel in usual.items()}
                    )
                    op._dispatch_cache.clear()
            yield

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """For a trace inside the trace, whose joint pass would otherwise end both."""
        try:
            yield
        finally:
            self.tracing = True

    def _hook(self, op: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
        def original(*args: Any, **kwargs: Any) -> Any:
            return op._op_dk(usual, *args, **kwargs) if isinstance(usual, DispatchKey) else usual(*args, **kwargs)

        if (
            active.get(None) is not self
            or op in self.busy
            or _EVERYTHING in self.busy
            or not self._is_ours(args, kwargs)
        ):
            return original(*args, **kwargs)
        fakes = substitution.unwrapped((args, kwargs))
        source = source_line(torch.fx.traceback.get_current_meta().get("stack_trace"))
        with self._settling(_EVERYTHING), substitution.untraced(fakes):
            needs = (each.requires_grad for each in tensors_in((args, kwargs)))
            fakes = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().requires_grad_(next(needs)), fakes)
            winner, decision = self.selector.choose(op, fakes[0], fakes[1], source)
        if winner.late:
            return original(*args, **kwargs)
        if get_proxy_mode():  # AOTAutograd runs the function once more, to learn about its outputs
            self.selector.note(decision)
        if winner is OWN_LOWERING:
            with self._settling(op):
                return original(*args, **kwargs)
        return self.substitute(winner, op, args, kwargs)

    def _is_ours(self, args: Any, kwargs: Any) -> bool:
        """Inductor also traces functions of its own, whose graphs it keeps for every later compile."""
        if self.eager:
            return True
        functional = any(isinstance(each, FunctionalTensor) for each in tensors_in((args, kwargs)))
        return functional and self.tracing and torch._guards.TracingContext.try_get() is not None

    def substitute(self, entry: Override, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def reference(*args: Any, **kwargs: Any) -> Any:
            with self._settling(_EVERYTHING):
                return op(*args, **kwargs)

        with self._settling(op):
            return substitution.Call(self.selector, entry, op, reference, args, kwargs).run()

    @contextlib.contextmanager
    def _settling(self, op: Any) -> Iterator[None]:
        mode = get_proxy_mode()
        last = next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None
        self.busy.append(op)
        try:
            yield
        finally:
            self.busy.pop()
        for node in reversed(mode.tracer.graph.nodes) if mode else ():
            if node is last:
                break
            node.meta[_SETTLED] = {str(op), *node.meta.get(_SETTLED, ())}

    def __call__(self, graph: Graph) -> None:
        self.tracing = False
        graph.eliminate_dead_code()
        for node in list(graph.nodes):
            if (
                node.op == "call_function"
                and node.target in self.selector.by_target
                and not node.target._schema.is_mutable
            ):
                self._visit(node)
        strides.follow_eager(graph)
        if self.before:
            self.before(graph)

    def _visit(self, node: Node) -> None:
        settled = node.meta.get(_SETTLED, ())
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        if str(node.target) in settled or _EVERYTHING in settled or not node.users:
            return
        self.node = node
        with substitution.untraced((args, kwargs)):
            winner, decision = self.selector.choose(
                node.target, args, kwargs, source_line(node.meta.get("stack_trace"))
            )
        self.selector.note(decision)
        if winner is not OWN_LOWERING:
            replace(node, lambda *args, **kwargs: self.substitute(winner, node.target, args, kwargs))
        self.node = None


def _has_kernel(op: Any, key: Any) -> bool:
    try:
        torch._ops.resolve_key(op, key)
    except NotImplementedError:
        return False
    return True


def _restore(op: Any, kernels: dict[Any, Any]) -> None:
    for key in _KEYS:
        op.py_kernels.pop(key, None)
    op.py_kernels.update({key: kernel for key, kernel in kernels.items() if key in _KEYS})
    op._dispatch_cache.clear()
