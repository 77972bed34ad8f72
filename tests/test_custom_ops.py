"""Ops of every schema reach the dispatcher with the arguments that eager gives them."""

import math

import pytest
import torch

from .helpers import assert_close, check, compiled, counting

AWKWARD = 'it\'s "quoted" \\ */ ??/ naïve\n'


@pytest.fixture
def define():
    with torch.library._scoped_library("custom_test", "FRAGMENT") as library:

        def define(schema, function, fake=None):
            name = library.define(schema)
            library.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"custom_test::{name}", fake or function, lib=library)
            return getattr(torch.ops.custom_test, name)

        yield define


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("float", [math.inf, -math.inf, math.nan, -0.0, 0.1, 3]),
        ("int", [2**40, -(2**63), 2**63 - 1]),
        ("Scalar", [True, 3, 2.5, 1 + 2j]),
        ("bool", [True, False]),
        ("str", ["", AWKWARD]),
        ("ScalarType?", [torch.bfloat16, None]),
        ("Device", [torch.device("cpu")]),
        ("MemoryFormat", [torch.channels_last]),
        ("Layout", [torch.strided]),
        ("int[]?", [[], [1, -2], None]),
        ("SymInt[2]", [[3, 4]]),
        ("float[]", [[0.5, -0.0]]),
        ("bool[]", [[True, False]]),
        ("str[]", [["a", AWKWARD]]),
        ("Scalar[]", [[1, 2.5]]),
    ],
)
def test_arguments(define, kind, values):
    seen = []
    op = define(
        f"note(Tensor x, {kind} value) -> Tensor",
        lambda x, value: (seen.append(repr(value)), x.clone())[1],
        lambda x, _: x.clone(),
    )

    def function(x):
        for value in values:
            x = op(x, value)
        return x

    function(torch.ones(2))
    compiled(function, fullgraph=True)(torch.ones(2))
    assert seen[len(values) :] == seen[: len(values)]


def test_tensor_lists_and_several_results(define, device):
    def mix(tensors, maybe, absent=None, *, scale=2.0):
        total = sum(tensors) * scale + sum(each for each in maybe if each is not None)
        return total, [total + 1, total.t().contiguous()], total.sum()

    op = define("mix(Tensor[] a, Tensor?[] b, Tensor? c=None, *, float scale=2.) -> (Tensor, Tensor[], Tensor)", mix)
    check(lambda x: op([x, x.t() + 1], [None, x[0]], scale=0.5), torch.randn(3, 3, device=device))


def test_mutation_and_no_result(define, device):
    op = define(
        "bump(Tensor(a!) x, Tensor(b!)[] more) -> ()", lambda x, more: [each.add_(1) for each in (x, *more)] and None
    )

    def function(x):
        y, z = x * 2, x * 3
        op(x, [y[1:], z])
        return y + z

    check(function, torch.randn(4, device=device), calls=2)
    check(lambda x: (x * 2, op(x, []))[0] + 1, torch.randn(4, device=device))


def test_symbolic_arguments(define):
    op = define(
        "pad(Tensor x, SymInt n, Scalar fill) -> Tensor", lambda x, n, fill: torch.cat([x, x.new_full((n,), fill)])
    )
    check(lambda x: op(x, x.shape[0] // 2, x.shape[0] + 1) + 1, torch.randn(7), dynamic=True)


def test_a_result_with_other_strides_is_accepted(define, device):
    op = define("turned(Tensor x) -> Tensor", lambda x: x.t().contiguous().t(), lambda x: x.new_empty(x.shape))
    check(lambda x: op(x) + x[0], torch.randn(3, 4, device=device))


def test_a_result_that_its_fake_misdescribes_is_an_error(define):
    op = define("liar(Tensor x) -> Tensor", lambda x: x.double(), torch.empty_like)
    with pytest.raises(
        RuntimeError, match=r"a result of custom_test.liar.default should be Float\[3\].* but is Double\[3\]"
    ):
        compiled(lambda x: op(x) + 1)(torch.ones(3))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_exception_keeps_its_type_and_the_next_call_works(define, device, error):
    def picky(x):
        if x.sum() < 0:
            raise error("negative")
        return x.clone()

    op = define("picky(Tensor x) -> Tensor", picky, torch.empty_like)
    fast, x = compiled(lambda x: op(x * 2) + 1), torch.ones(3, device=device)
    with pytest.raises(error, match="negative"):
        fast(-x)
    with counting() as counts:
        assert_close(fast(x), x * 3)
    assert counts["python_ops"] == 1
