"""Which candidate wins, what `explain` says of it, and how a change reaches code that is already compiled."""

import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import inductor_ext
from inductor_ext import explain, override, overrides
from inductor_ext.report import Loss

from .helpers import assert_close, compiled, counting, run_script

aten = torch.ops.aten
X = torch.eye(2)


def square(x):
    return x @ x


def scaled(name, factor, op=aten.mm.default, **kwargs):
    """The result tells who won, and needs no C++ kernel."""
    override(op, name=name, **kwargs)(lambda a, b: torch.addmm(a, a, b, beta=0, alpha=factor))


def winner(function):
    return int(function(X)[0, 0])


def reverse(op, device, candidates):
    assert op in (aten.mm.default, aten.addmm.default) and device == "cpu"
    return sorted(candidates, key=lambda each: each.name, reverse=True)[1:]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3),
        ({"override_order": ["a"]}, 2),
        ({"override_order": " C , A"}, 4),
        ({"override_order": "inductor,a"}, 1),
        ({"override_order": "native a builtin"}, 2),
        ({"override_order": "builtin a"}, 1),
        ({"override_order": {"aten::mm": "a", "gelu": ["c"]}}, 2),
        ({"override_order": {aten.mm.default: ["c"], "mm": "a"}}, 4),
        ({"override_order": "gelu=c; aten.mm = a, b"}, 2),
        ({"override_order": '{"mm": ["inductor"]}'}, 1),
        ({"disabled_overrides": "B"}, 4),
        ({"disabled_overrides": ["python"]}, 1),
        ({"override_order_fn": reverse}, 4),
        ({"override_order_fn": f"{__name__}.reverse"}, 4),
    ],
)
def test_order(options, expected):
    scaled("a", 2)
    scaled("b", 3, priority=1)
    scaled("c", 4)
    assert winner(compiled(square, options=options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"override_order": "my_gemm"}, "Did you mean 'my_mm'"),
        ({"disabled_overrides": "tritn"}, "Did you mean 'triton'"),
        ({"override_order": {"aten::mmm": "my_mm"}}, "has the key 'aten::mmm', which is no op"),
        ({"override_order": "fastest,my_mm"}, "stands alone"),
        ({"override_order_fn": "no.such.function"}, "'no.such.function': it cannot be imported"),
        ({"override_order_fn": "math.pi"}, "'math.pi': it is not callable"),
        ({"override_order_fn": lambda *_: ["my_mm"]}, "must return some of its candidates"),
    ],
)
def test_mistakes_are_named(options, message):
    scaled("my_mm", 2)
    with pytest.raises(Exception, match=message):
        compiled(square, options=options)(X)


def test_fifty_edits_without_dynamo():
    fast = compiled(square)
    assert winner(fast) == 1
    frames = counters["frames"]["total"]
    for factor in range(2, 52):
        scaled("mine", factor)
        with counting() as counts:
            assert winner(fast) == factor
        assert counts["calls"] == 1
    assert counters["frames"]["total"] == frames


def test_switches_take_effect_and_earlier_code_is_reused():
    scaled("a", 2)
    scaled("b", 3)
    fast = compiled(square)

    def tour():
        assert winner(fast) == 3
        with overrides.disabled("b"):
            assert winner(fast) == 2
            with overrides.disabled():
                assert winner(fast) == 1
        with inductor_ext.config.patch(override_order="a"):
            assert winner(fast) == 2

    tour()
    compiles = counters["aot_autograd"]["total"]
    tour()
    assert counters["aot_autograd"]["total"] == compiles
    overrides.remove("b")
    assert winner(fast) == 2


def test_an_edit_to_a_dynamic_graph_keeps_its_guards():
    fast, w = compiled(lambda x, w: x @ w, dynamic=True), torch.randn(3, 3)
    fast(torch.randn(4, 3), w)
    scaled("small", 2, cond=lambda a, b: a.shape[0] < 8)
    compiles = counters["aot_autograd"]["total"]
    for rows in (5, 9, 6, 30, 7):
        x = torch.randn(rows, 3)
        assert_close(fast(x, w), x @ w * (2 if rows < 8 else 1))
    assert counters["aot_autograd"]["total"] == compiles + 2


def test_an_edit_reaches_a_module_that_trains_and_mutates():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    fast, x = compiled(model), torch.randn(5, 2)
    before = fast(x)
    override("linear", name="negated")(lambda x, w, b: -torch.nn.functional.linear(x, w, b))
    after = fast(x)
    after.sum().backward()
    assert_close(after, -before)
    assert model[1].num_batches_tracked == 2 and model[0].weight.grad is not None


def test_backward_uses_the_state_that_its_forward_saw():
    override(aten.tanh_backward.default, name="flat")(lambda grad, y: grad * 0)
    x = torch.randn(3, requires_grad=True)
    y = compiled(lambda x: x.tanh().sum())(x)
    overrides.remove("flat")
    y.backward()
    assert not x.grad.any()


def test_aot_switch(monkeypatch):
    assert inductor_ext.aot_enabled()
    inductor_ext.set_aot_enabled(False)
    assert not inductor_ext.aot_enabled()
    inductor_ext.set_aot_enabled(True)
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE_AOT", "True ")
    assert not inductor_ext.aot_enabled()


def test_explain():
    scaled("last", 2)
    scaled("used", 2)
    scaled("picky", 2, cond=lambda a, b: False)
    scaled("off", 2)
    scaled("gpu_only", 2, device="cuda")
    scaled("fly", 2, language="FlyDSL")
    report = explain(square, options={"disabled_overrides": "off"})(X)
    op, source, won, losers = report.decisions[0]
    assert (op, won) == ("aten.mm.default", "used")
    assert source.startswith(__file__) and source.endswith("return x @ x")
    assert {each.name: each.reason for each in losers} == {
        "picky": Loss.CONDITION,
        "builtin_tiny_matmul": Loss.ORDER,
        "last": Loss.ORDER,
        "inductor": Loss.ORDER,
        "off": Loss.DISABLED,
        "gpu_only": Loss.DEVICE,
        "fly": Loss.ABSENT,
    }
    (graph,) = report.graphs
    assert (graph.launches, graph.replay) == (1, "no, it runs on the CPU")
    assert "aten::addmm" in Path(graph.code).read_text()
    assert "fly: flydsl is not installed" in str(report) and "flydsl" not in sys.modules
    assert explain(square)(X).winners("aten.mm") == {"off": 1}
    assert winner(compiled(square)) == 2


def test_fastest_rejects_a_slow_override_and_picks_a_fast_one():
    def slow(x, w):
        return sum((x * n) @ w.t() for n in (1.0, 0.0, 0.0, 0.0, 0.0, 0.0))

    def function(x, w):
        return torch.nn.functional.linear(x, w)

    x, w = torch.randn(384, 384), torch.eye(384)
    override("linear", name="slow")(slow)
    report = explain(function, options={"override_order": "fastest"})(x, w)
    assert report.winners("linear") == {"inductor": 1} and report.decisions[0].losers[0].reason is Loss.SLOWER
    override("linear", name="quick", priority=-1)(lambda x, w: x * w.diagonal())
    first = explain(function, options={"override_order": "fastest"})(x, w)
    assert first.winners() == {"quick": 1}
    assert explain(function, options={"override_order": "fastest"})(x, w).timings == first.timings, "it is remembered"
    assert_close(compiled(function, options={"override_order": "fastest"})(x, w), x)


def test_fastest_leaves_inputs_and_seeds_alone():
    scaled("mine", 1)
    fast, x = compiled(lambda x: x.add_(1) @ torch.rand_like(x), options={"override_order": "fastest"}), X.clone()
    torch.manual_seed(1)
    first = fast(x)
    assert_close(x, X + 1)
    torch.manual_seed(1)
    assert_close(fast(X.clone()), first)


SCRIPT = """
    import sys, torch, inductor_ext, helper

    @inductor_ext.override("mm", name="mine", cond=lambda a, b: a.shape[0] < 8)
    def mine(a, b):
        return helper.product(a, b)

    @torch.library.custom_op("script::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(lambda x: torch.empty_like(x))
    same.register_autograd(lambda context, grad: helper.gradient(grad))
    fast = torch.compile(lambda x, w: x @ w, backend="inductor_ext", dynamic=True)
    results = [int(fast(torch.ones(rows, 2), torch.eye(2))[0, 0]) for rows in map(int, sys.argv[1:])]
    x = torch.ones(2, 2, requires_grad=True)
    torch.compile(lambda x: same(x), backend="inductor_ext")(x).backward(torch.ones(2, 2))
    print(results, int(x.grad[0, 0]), inductor_ext.counters()["cache_hits"])
"""
HELPER = """
import torch
def product(a, b): return torch.addmm(b[0], a, b, beta=0, alpha={})
def gradient(grad): return torch.addmm(grad, grad, grad, alpha=0, beta={})
"""


@pytest.mark.slow
def test_caches_follow_edits_between_runs(tmp_path):
    def run(factor, slope, *rows):
        (tmp_path / "helper.py").write_text(HELPER.format(factor, slope))
        return run_script(tmp_path, SCRIPT, *rows, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout.split("\n")[-2]

    assert run(2, 5, 4).startswith("[2] 5")
    assert run(2, 5, 5, 9).rsplit(" ", 1) in (["[2, 1] 5", hits] for hits in "23")
    assert run(3, 6, 4).startswith("[3] 6")


def test_entry_points_and_logs(tmp_path):
    (tmp_path / "offer-1.dist-info").mkdir()
    (tmp_path / "offer-1.dist-info/METADATA").write_text("Name: offer\nVersion: 1\n")
    (tmp_path / "offer-1.dist-info/entry_points.txt").write_text("[inductor_ext.overrides]\noffer = offer\n")
    (tmp_path / "offer.py").write_text(
        "import inductor_ext\ninductor_ext.override('mm', name='offered')(lambda a, b: b @ a)\n"
    )
    script = """
        import sys, torch, inductor_ext
        assert "offer" not in sys.modules
        a, b = torch.randn(2, 2, 2)
        assert torch.allclose(torch.compile(lambda a, b: a @ b, backend="inductor_ext")(a, b), b @ a)
    """
    environment = {
        "TORCH_LOGS": "inductor_ext",
        "TORCH_TRACE": str(tmp_path / "trace"),
        "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    }
    assert "offered" in run_script(tmp_path, script, env=environment).stderr
    assert "inductor_ext_overrides" in next((tmp_path / "trace").iterdir()).read_text()


@pytest.mark.skipif(not hasattr(getattr(torch, "_native", None), "aot_enabled"), reason="needs torch._native")
def test_torch_native(tmp_path):
    (tmp_path / "order.py").write_text("def newest_first(op, key, nodes):\n    return nodes[::-1]\n")
    script = """
        import torch, inductor_ext
        from torch._native import registry

        for name, factor in (("first", 2), ("second", 3)):
            cond, impl = lambda x: x.dim() == 1, lambda x, factor=factor: x * factor
            registry.register_op_override(name, "aten", "sin", "CPU", cond, impl, allow_multiple_override=True)
        registry._register_all_overrides()
        fast, x = torch.compile(lambda x: x.sin(), backend="inductor_ext", options={"strict": True}), torch.ones(2)
        assert fast(x)[0] == 2
        with inductor_ext.overrides.disabled("native:first"):
            assert fast(x)[0] == 3
        registry.deregister_op_overrides(disable_dsl_names="first")
        assert fast(x)[0] == 3
        registry.reenable_op_overrides(enable_dsl_names="first")
        registry.reorder_graphs_from_user_function(torch._native.get_user_ordering_fn(), reregister_overrides=True)
        assert fast(x)[0] == 3
        assert inductor_ext.explain(lambda x: x.sin())(x[None]).winners() == {"inductor": 1}
        torch._native.set_aot_enabled(False)
        assert not inductor_ext.aot_enabled()
    """
    run_script(tmp_path, script, env={"TORCH_PYTHON_NATIVE_USER_GRAPH_ORDER_FN": "order.newest_first"})
