"""Traces an override in the place of one call of an op: checked, with the op's layout, aliasing and gradient."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import OverrideError
from ..overrides import languages
from ..overrides.registry import Override, is_pattern, op_name
from ..overrides.selection import Selector, call_with
from . import foreign
from .values import is_trained, tensors_in, typical

Function = Callable[..., Any]


def unwrapped(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, from_fun, tree)


@contextlib.contextmanager
def untraced(tree: Any) -> Iterator[None]:
    """For looking at fake tensors without adding to the graph."""
    mode = next(filter(None, map(maybe_get_fake_mode, tensors_in(tree))), None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        if mode:
            stack.enter_context(mode)
            if mode.shape_env:
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextlib.contextmanager
def _triton_is_traced() -> Iterator[None]:
    """Makes a plain `kernel[grid](...)` do what it would under `torch.library.wrap_triton`, on this thread."""
    if not sys.modules.get("triton"):
        yield
        return
    from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper
    from triton.runtime.jit import KernelInterface

    launcher, thread = KernelInterface.__getitem__, threading.get_ident()

    def with_grid(kernel: Any, grid: Any) -> Any:
        return (
            TraceableTritonKernelWrapper(kernel, None, grid)
            if threading.get_ident() == thread
            else launcher(kernel, grid)
        )

    with mock.patch.object(KernelInterface, "__getitem__", with_grid):
        yield


def _laid_out_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    with disable_proxy_modes_tracing():
        return all(statically_known_true(n == 1) or statically_known_true(ours == theirs) for n, ours, theirs in axes)


def axis_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -typical(tensor.stride(axis)))


def _empty_like(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The trace has not seen how the dynamic sizes of `expected` were computed, so it gets those of `actual`."""
    dense = torch.empty_permuted(actual.shape, axis_order(expected), dtype=actual.dtype, device=actual.device)
    return dense if _laid_out_alike(dense, expected) else actual.new_empty_strided(actual.shape, expected.stride())


class _ValueOf(torch.autograd.Function):
    """The override's value, with the replaced op's gradient. What only that op's value needed is dead code."""

    @staticmethod
    def forward(context: Any, reference: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: "Call", *tensors: torch.Tensor) -> Any:
        context.call = call
        context.save_for_backward(*tensors)
        operands = [each.clone() if n in call.written else each for n, each in enumerate(tensors)]
        return tuple(call.values(*call.with_tensors(operands)))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        call = context.call
        args, kwargs = call.with_tensors(context.saved_tensors)
        backward = functools.partial(call.entry.backward, gradients[0] if len(gradients) == 1 else gradients)
        with call.blamed("backward"), _triton_is_traced():
            found = call_with(call.entry, backward, "backward", call.op, args, kwargs)
        found = [*found] if isinstance(found, tuple | list) else [found]
        flat: list[Any] = []
        for arg, gradient in zip(args, found + [None] * len(args), strict=False):
            wanted, given = tensors_in(arg), pytree.tree_leaves(gradient)
            flat += given if wanted and gradient is not None else [None] * len(wanted)
        flat += [None] * len(tensors_in(kwargs))
        for tensor, gradient, needed in zip(context.saved_tensors, flat, context.needs_input_grad[1:], strict=False):
            if needed and gradient is not None:
                call.check(gradient, tensor, "backward")
        return None, *flat


class Call:
    """`reference` computes the op itself."""

    def __init__(
        self,
        selector: Selector,
        entry: Override,
        op: Any,
        reference: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.selector, self.entry, self.op, self.reference = selector, entry, op, reference
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.operands = tensors_in((self.args, self.kwargs))
        formals = () if is_pattern(op) else torch._library.utils.zip_schema(op._schema, self.args, self.kwargs)
        written = tensors_in([value for formal, value in formals if formal.alias_info and formal.alias_info.is_write])
        self.written = [n for n, each in enumerate(self.operands) if any(each is other for other in written)]
        fakes = unwrapped(self.operands)
        with untraced(fakes), torch.no_grad():
            fakes = [each.detach() for each in fakes]
            args, kwargs = self.with_tensors(fakes)
            self.expected, self.structure = pytree.tree_flatten(reference(*args, **kwargs))
        # For each result, the written operand that it is, if any.
        self.returns = [next((n for n in self.written if fakes[n] is each), None) for each in self.expected]
        self.fresh = [
            each
            for each, n in zip(self.expected, self.returns, strict=True)
            if isinstance(each, torch.Tensor) and n is None
        ]
        self.is_view = not is_pattern(op) and any(
            each.alias_info and not each.alias_info.is_write for each in op._schema.returns
        )

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        remaining = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), (self.args, self.kwargs))

    @contextlib.contextmanager
    def blamed(self, role: str) -> Iterator[None]:
        try:
            yield
        except (OverrideError, torch._dynamo.exc.RestartAnalysis):
            raise
        except Exception as error:
            raise OverrideError(f"{self.entry}: its {role} raised {type(error).__name__}: {error}") from error

    def check(self, actual: Any, expected: torch.Tensor, role: str = "function") -> None:
        def described(value: Any) -> str:
            is_tensor = isinstance(value, torch.Tensor)
            return f"{value.dtype}{list(value.shape)} on {value.device}" if is_tensor else type(value).__name__

        same = isinstance(actual, torch.Tensor) and (actual.dtype, actual.device, actual.dim()) == (
            expected.dtype,
            expected.device,
            expected.dim(),
        )
        with disable_proxy_modes_tracing():
            fits = same and (free_unbacked_symbols(expected) or actual.shape == expected.shape)
        if not fits:
            raise OverrideError(
                f"{self.entry}: its {role} returns {described(actual)}, "
                f"but {op_name(self.op)} needs {described(expected)}"
            )

    def _invoke(self, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> Any:
        entry = self.entry
        results = pytree.tree_unflatten(
            [each if n is None else None for each, n in zip(self.expected, self.returns, strict=True)], self.structure
        )
        function = entry.function
        if languages.LANGUAGES[self.selector.language(entry)].opaque:
            key = self.selector.fingerprint(entry).digest
            function = functools.wraps(function, updated=())(
                lambda *args, **kwargs: foreign.call_opaque(key, args, kwargs)
            )
        names = [] if is_pattern(self.op) else [formal.name for formal in self.op._schema.arguments]
        required = max([len(args), *(names.index(name) + 1 for name in kwargs)])
        token = foreign.site.set(foreign.Site(str(entry), entry.function, results, written, required))
        try:
            with self.blamed("function"), _triton_is_traced():
                return call_with(entry, function, "function", self.op, args, kwargs)
        finally:
            foreign.site.reset(token)

    def values(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """The override's new tensors, then the operands that it has written."""
        operands = tensors_in((args, kwargs))
        written = [operands[n] for n in self.written]
        result = self._invoke(args, kwargs, written)
        returned = pytree.tree_leaves(result)
        if result is None and not self.fresh:
            return written
        if len(returned) != len(self.expected):
            raise OverrideError(
                f"{self.entry}: its function returns {len(returned)} values, "
                f"but {op_name(self.op)} has {len(self.expected)}"
            )
        taken = {StorageWeakRef(each.untyped_storage()) for each in operands if torch._C._has_storage(each)}
        values = []
        for actual, expected, operand in zip(returned, self.expected, self.returns, strict=True):
            if operand is not None and actual is not None and actual is not operands[operand]:
                self.check(actual, expected)
                operands[operand].copy_(actual)
            elif operand is None and isinstance(expected, torch.Tensor):
                self.check(actual, expected)
                if free_unbacked_symbols(expected):
                    actual = actual.contiguous()
                elif not _laid_out_alike(actual, expected):
                    actual = _empty_like(actual, expected).copy_(actual)
                elif StorageWeakRef(actual.untyped_storage()) in taken:
                    actual = actual.clone()
                taken.add(StorageWeakRef(actual.untyped_storage()))
                values.append(actual)
        return values + written

    def _with_copies(self, detached: bool) -> list[torch.Tensor]:
        operands = [each.detach() if detached else each for each in self.operands]
        return [each.clone() if n in self.written else each for n, each in enumerate(operands)]

    def _references(self) -> list[torch.Tensor]:
        copies = self._with_copies(detached=False)
        args, kwargs = self.with_tensors(copies)
        results = zip(pytree.tree_leaves(self.reference(*args, **kwargs)), self.returns, strict=True)
        return [each for each, n in results if isinstance(each, torch.Tensor) and n is None] + [
            copies[n] for n in self.written
        ]

    def run(self) -> Any:
        entry = self.entry
        if self.is_view:
            raise OverrideError(f"{entry}: {op_name(self.op)} returns a view, so there is nothing to compute")
        differentiated = is_trained(self.operands)
        random = torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ()) and not self._draws_nothing()
        verified = self.selector.state.options.verify_overrides and not entry.unconditional and not random
        borrows_gradient = differentiated and entry.backward is None and not entry.differentiable
        if borrows_gradient and random:
            raise OverrideError(
                f"{entry} needs a backward: the gradient of {op_name(self.op)} is for other random numbers"
            )
        references = self._references() if verified or borrows_gradient else []
        if differentiated and entry.backward is not None:
            values = list(_OwnGradient.apply(self, *self._with_copies(detached=False)))
        elif entry.differentiable:
            values = self.values(self.args, self.kwargs)
        else:
            with torch.no_grad():
                values = self.values(*self.with_tensors(self._with_copies(True) if references else self.operands))
        if verified:
            checked = [
                torch.ops.inductor_ext.verify(str(entry), a.detach(), b.detach())
                for a, b in zip(values, references, strict=True)
            ]
            values = [
                _ValueOf.apply(*pair) if pair[0].requires_grad else pair[1]
                for pair in zip(values, checked, strict=True)
            ]
        if borrows_gradient:
            values = [
                _ValueOf.apply(*pair) if pair[0].requires_grad else pair[1]
                for pair in zip(references, values, strict=True)
            ]
        for n, value in zip(self.written, values[len(self.fresh) :], strict=True):
            if value is not self.operands[n]:
                self.operands[n].copy_(value)
        fresh = iter(values)
        results = [
            self.operands[n] if n is not None else next(fresh) if isinstance(each, torch.Tensor) else each
            for each, n in zip(self.expected, self.returns, strict=True)
        ]
        return pytree.tree_unflatten(results, self.structure)

    def _draws_nothing(self) -> bool:
        given = {
            formal.name: value
            for formal, value in torch._library.utils.zip_schema(self.op._schema, self.args, self.kwargs)
        }
        has_dropout = any(formal.name == "dropout_p" for formal in self.op._schema.arguments)
        return (has_dropout and not given.get("dropout_p")) or given.get("train", True) is False
