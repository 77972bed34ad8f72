"""Any op can be overridden, and gradients stay right. Overrides here are off by a mark, to show that they ran."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import OverrideError, override

from .helpers import assert_close, compiled

aten = torch.ops.aten
MARK = 100.0


def marked(op, name="mine", mark=MARK, **kwargs):
    """Registers an override that calls the op that it replaces."""
    target = aten.linear.default if op is F.linear else op
    override(op, name=name, **kwargs)(lambda *args, **kwargs: target(*args, **kwargs) + mark)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (aten.exp.default, lambda x, w: (x @ w / 4).exp()),
        (aten.gelu, lambda x, w: F.gelu(x * w)),
        (F.linear, F.linear),
        (aten.rms_norm.default, lambda x, w: F.rms_norm(x, (4,), w[0])),
        (aten.layer_norm.default, lambda x, w: F.layer_norm(x, (4,), w[0])),
        (
            aten.scaled_dot_product_attention.default,
            lambda x, w: F.scaled_dot_product_attention(x[None, None], w[None, None], w[None, None]),
        ),
        (aten.addmm.default, lambda x, w: F.linear(x, w, w[0])),
    ],
    ids=["plain", "decomposed", "linear", "rms_norm", "layer_norm", "attention", "inside_a_composite"],
)
def test_value_is_the_overrides_and_gradient_the_ops(op, function):
    marked(op)
    args = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    actual, expected = compiled(function)(*args), function(*args)
    assert_close(actual, expected + MARK)
    gradient = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, args, gradient) for each in (actual, expected)))


def test_composite_under_inference_mode():
    marked(F.linear)
    with torch.inference_mode():
        x = torch.randn(4, 4)
        assert_close(compiled(lambda x: F.linear(x, x))(x), F.linear(x, x) + MARK)


def test_op_that_only_a_decomposition_produces():
    override("erf", name="zero")(lambda x: torch.zeros_like(x))
    x = torch.randn(5)
    assert_close(compiled(lambda x: F.gelu(x))(x), x / 2)


def test_backward_op():
    marked(aten.tanh_backward.default)
    x = torch.randn(5, requires_grad=True)
    compiled(lambda x: x.tanh().sum())(x).backward()
    assert_close(x.grad, 1 - x.tanh() ** 2 + MARK)


@pytest.mark.parametrize("trains", [False, True])
def test_in_place_op(trains):
    override("aten::mul_.Tensor", name="mine")(lambda x, y: x.mul_(y).add_(MARK))

    def function(x, y):
        z = x + 1
        z[1:].mul_(y[1:])
        return z

    args = [torch.randn(4, requires_grad=trains) for _ in range(2)]
    actual, expected = compiled(function)(*args), function(*args)
    assert_close(actual, expected + torch.tensor([0, MARK, MARK, MARK]))
    if trains:
        assert_close(*(torch.autograd.grad(each.sum(), args) for each in (actual, expected)))


def test_custom_op_and_several_results():
    @torch.library.custom_op("override_test::halves", mutates_args=())
    def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x / 2, x / 2

    halves.register_fake(lambda x: (x.clone(), x.clone()))
    override(halves, name="mine")(lambda x: (x, x))
    x = torch.randn(3)
    first, second = compiled(lambda x: halves(x))(x)
    assert_close((first, second), (x, x))
    assert len({x.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3


def test_own_backward():
    override(aten.mul.Tensor, name="mine", backward=lambda grad, x, y: (grad * 7, None))(lambda x, y: x * y)
    x = torch.randn(3, requires_grad=True)
    compiled(lambda x: (x * 3).sum())(x).backward()
    assert_close(x.grad, torch.full((3,), 7.0))


def test_other_strides_are_accepted():
    override(aten.sin.default, name="turned")(lambda x: x.t().contiguous().cos().t())
    x = torch.randn(3, 4)
    flat, same = compiled(lambda x: ((y := x.sin()).view(-1), y))(x)
    assert_close(flat, x.cos().view(-1))
    assert same.is_contiguous()


def test_condition_on_a_dynamic_size_is_a_guard():
    marked(aten.mm.default, cond=lambda x, w: x.shape[0] < 8)
    fast, w = compiled(lambda x, w: x @ w, dynamic=True), torch.randn(3, 3)
    for rows in (4, 9, 5, 20):
        x = torch.randn(rows, 3)
        assert_close(fast(x, w), x @ w + MARK * (rows < 8))


def test_devices_and_defaults():
    marked(aten.gelu.default, name="elsewhere", device=" CUDA", mark=1)
    override(aten.gelu.default, name="here", device="cpu", cond=lambda x, **kwargs: kwargs == {"approximate": "none"})(
        lambda x: x * 0
    )
    x = torch.randn(3)
    assert_close(
        compiled(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")))(x), (x * 0, F.gelu(x, approximate="tanh"))
    )


def test_eager_and_stock_are_unaffected():
    marked(aten.mm.default)
    x, before = torch.randn(3, 3), dict(aten.mm.default.py_kernels)
    assert_close(compiled(lambda x: x @ x)(x), x.mm(x) + MARK)
    assert_close(torch.compile(lambda x: x @ x)(x), (x[:, :, None] * x).sum(1))
    assert aten.mm.default.py_kernels == before


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(eps + (wide**2).mean(-1, True))).type_as(x) * weight


def swiglu(gate, up):
    return F.silu(gate) * up


def spelled_otherwise(x, weight, dim=1, power=2):
    dtype = x.dtype
    x = x.to(torch.float32)
    variance = x.pow(power).mean(dim=dim, keepdim=True)
    return weight * (x * (variance + 1e-5).rsqrt()).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pattern(dtype):
    seen = []
    override(rms_norm, name="mine")(
        lambda x, weight, eps: (seen.append((x.dtype, eps)), rms_norm(x, weight, eps) * 2)[1]
    )
    args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 4), (4,))]
    actual, expected = (
        compiled(spelled_otherwise, options={"force_disable_caches": True})(*args),
        spelled_otherwise(*args),
    )
    assert set(seen) == {(dtype, 1e-5)}
    assert_close(actual, expected * 2, rtol=3e-2, atol=3e-2)
    assert_close(*(torch.autograd.grad(each.sum(), args) for each in (actual, expected)), rtol=3e-2, atol=3e-2)


def mutated_midway(gate, up):
    activated = F.silu(gate)
    gate.add_(1)
    return activated * up


def test_what_is_not_the_pattern_is_left():
    marked(rms_norm)
    marked(swiglu, name="swiglu")
    x, weight = torch.randn(4, 4), torch.randn(4)

    def function(x, weight):
        others = spelled_otherwise(x, weight, dim=0), spelled_otherwise(x, weight, power=4), mutated_midway(x + 1, x)
        return *others, x * F.silu(x + 2)

    expected = list(function(x, weight))
    expected[-1] += MARK
    assert_close(list(compiled(function)(x, weight)), expected)


def test_unconditional_override_survives_every_switch(monkeypatch):
    marked(aten.mm.default, name="meaning", unconditional=True)
    marked(aten.mm.default, name="other", mark=1, priority=9)
    options = {"override_order": "inductor", "disabled_overrides": "meaning", "verify_overrides": True}
    x = torch.randn(3, 3)
    fast = compiled(lambda x: x @ x, options=options | {"override_order_fn": lambda op, device, candidates: []})
    with inductor_ext.overrides.disabled():
        assert_close(fast(x), x @ x + MARK)
    with inductor_ext.overrides._unconditional_masked():
        assert_close(fast(x), x @ x)

    def mutating(x, y):
        return x.add_(1) @ y

    aliased, y = compiled(mutating), x.clone()
    aliased(x.clone(), x.clone())
    assert_close(aliased(y, y[:]), (x + 1) @ (x + 1) + MARK)


def test_unconditional_override_survives_a_fallback():
    marked(aten.mm.default, unconditional=True)
    x = torch.randn(3, 3)
    fast = torch.compile(lambda x: (torch.ops.higher_order.print("{x}", x=1), x @ x)[1], backend="inductor_ext")
    assert_close(fast(x), x @ x + MARK)


@pytest.mark.parametrize(
    ("function", "cond", "message"),
    [
        (lambda x: x[:1], None, r"returns torch.float32\[1\] on cpu, but aten.gelu.default needs torch.float32\[3\]"),
        (lambda x: x.double(), None, "returns torch.float64"),
        (lambda x: x.to("meta"), None, "on meta"),
        (lambda x: (x, x), None, "returns 2 values"),
        (lambda x: None, None, "returns NoneType"),
        (lambda x, extra: x, None, "missing a required argument: 'extra'"),
        (lambda x: x.nonsense, None, "its function raised AttributeError"),
        (lambda x: x, lambda x: 1 / 0, "its condition raised ZeroDivisionError"),
    ],
)
def test_faults_name_the_override_and_its_file(function, cond, message):
    override(aten.gelu.default, name="faulty", cond=cond)(function)
    with pytest.raises(Exception, match=rf"override 'faulty' \(.*test_overrides.py:\d+\).*{message}"):
        compiled(lambda x: F.gelu(x))(torch.randn(3))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("aten::gelo", {}, "Did you mean 'aten::gelu'"),
        (aten.mm, {}, r"its function takes \(x\), but aten.mm is called as"),
        ("gelu", {"name": "two words"}, "one word"),
        ("gelu", {"name": "Inductor"}, "reserved"),
        ("gelu", {"device": "cudda"}, "not a device"),
        ("gelu", {"language": "tritn"}, "Did you mean 'triton'"),
        (3, {}, "is not an op"),
    ],
)
def test_bad_registration_is_refused(op, arguments, message):
    with pytest.raises(OverrideError, match=message):
        override(op, **{"name": "mine", **arguments})(lambda x: x)
    assert not inductor_ext.overrides.registered()


def test_random_op_needs_its_own_backward():
    override(aten.native_dropout.default, name="mine")(lambda x, p, train: aten.native_dropout(x, p, train))
    with pytest.raises(Exception, match="needs a backward"):
        compiled(lambda x: aten.native_dropout(x, 0.5, True)[0])(torch.randn(3, requires_grad=True))


@pytest.mark.parametrize("trains", [False, True])
def test_verify_overrides(trains):
    fast, x = (
        compiled(lambda x: x.sigmoid() * 2, options={"verify_overrides": True}),
        torch.randn(64, requires_grad=trains),
    )
    override("sigmoid", name="mine")(lambda x: 0.5 * torch.tanh(x / 2) + 0.5)
    assert_close(fast(x), x.sigmoid() * 2)
    override("sigmoid", name="mine")(lambda x: 0.5 * torch.tanh(x / 2.1) + 0.5)
    with pytest.raises(OverrideError, match=r"override 'mine'.*does not compute"):
        fast(x)


def test_registering_from_many_threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: marked(aten.mm.default, name=f"n{n % 100}"), range(400)))
    assert sorted(each.name for each in inductor_ext.overrides.registered()) == sorted(f"n{n}" for n in range(100))


def test_an_override_whose_result_has_derived_sizes_and_another_layout():
    @inductor_ext.override("aten.avg_pool2d.default", name="pairs")
    def pairs(x, *rest):
        return (x[..., :-1:2, :] + x[..., 1::2, :]).contiguous(memory_format=torch.channels_last)

    fast = compiled(lambda x: torch.nn.functional.avg_pool2d(x, (2, 1)).flatten(1), dynamic=True)
    for x in (torch.randn(2, 3, 8, 5), torch.randn(4, 3, 12, 7)):
        assert_close(fast(x), 2 * torch.nn.functional.avg_pool2d(x, (2, 1)).flatten(1))
