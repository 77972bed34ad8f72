"""Overrides in Triton, in native code and in other kernel languages; and the examples."""

import importlib.util
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from examples import native_kernel as native_example
from inductor_ext import OverrideError, native_kernel, override
from inductor_ext.inductor import foreign
from inductor_ext.overrides import languages

from .helpers import assert_close, compiled, counting, run_script

aten = torch.ops.aten
EXAMPLES = Path(native_example.__file__).parent
SOURCE = """
#include <inductor_ext/native.h>
static_assert(!std::is_copy_constructible_v<ix::Tensor>);

std::tuple<ix::Tensor, ix::Tensor> extremes(ix::TensorView x, std::optional<int64_t> dim, bool keep) {
  IX_CHECK(x.data<float>()[0] >= 0, "the first element is ", x.data<float>()[0]);
  ix::Tensor scratch = ix::zeros({4}, x.dtype, x.device), low = ix::zeros({}, x.dtype, x.device);
  ix::Tensor high = ix::empty({}, x.dtype, x.device);
  high.data<float>()[0] = 7 + scratch.data<float>()[3] + dim.has_value() + keep;
  return {std::move(low), std::move(high)};
}

void clamp_(ix::TensorView x, std::optional<double> low) {
  for (int64_t i = 0; i < x.numel(); ++i) x.data<float>()[i] = *low;
}

ix::Tensor describe(ix::TensorView x, std::vector<int64_t> sizes, std::string text, ix::DType dtype) {
  ix::Tensor y = ix::zeros({x.size(-1)}, dtype, x.device);
  y.data<int64_t>()[0] = sizes[1] + text.size();
  return y;
}

ix::Tensor short_result(ix::TensorView x) { return ix::zeros({1}, x.dtype, x.device); }
"""


def test_native_results_defaults_and_errors():
    override(aten.aminmax.default, name="mine")(native_kernel(SOURCE, "extremes"))
    fast = compiled(lambda x: tuple(torch.aminmax(x)))
    with pytest.raises(RuntimeError, match=r"<extremes>:6: .* does not hold: the first element is -1"):
        fast(-torch.ones(3))
    with counting() as counts:
        assert [int(each) for each in fast(torch.ones(3))] == [0, 7]
    assert counts["python_ops"] == 0


def test_native_in_place():
    override(aten.clamp_.default, name="mine")(native_kernel(SOURCE, "clamp_"))
    x = torch.randn(3)
    assert_close(compiled(lambda x: x.clamp_(0.5) + 1)(x), torch.full((3,), 1.5))
    assert_close(x, torch.full((3,), 0.5))


def test_native_kernel_called_directly():
    kernel, x = native_kernel(SOURCE, "describe"), torch.ones(2)
    assert kernel(x, [1, 40], "ab", torch.int64, like=x.long()).tolist() == [42, 0]
    with pytest.raises(TypeError, match="parameter 2 is a list"):
        kernel(x, 1, "ab", torch.int64, like=x.long())


def test_native_faults_name_the_override():
    override("sin", name="short")(native_kernel(SOURCE, "short_result"))
    with pytest.raises(
        RuntimeError, match=r"override 'short' \(.*test_override_kernels.py.*returns Float\[1\] on cpu, not Float\[3\]"
    ):
        compiled(lambda x: x.sin())(torch.ones(3))
    override("sin", name="broken")(native_kernel("void f() { nonsense; }", "f"))
    with pytest.raises(Exception, match=r"(?s)override 'broken'.*<f>:1:.*nonsense"):
        compiled(lambda x: x.sin())(torch.ones(3))


def test_untraceable_callable_runs_on_real_tensors(monkeypatch):
    monkeypatch.setitem(languages.LANGUAGES, "cutedsl", languages.Language(module="math", opaque=True))

    @override("gelu", name="mine", language="CuTe DSL")
    def mine(x, *, approximate):
        return torch.from_numpy(x.numpy() * len(approximate))

    x = torch.randn(3)
    assert_close(compiled(lambda x: F.gelu(x, approximate="tanh"))(x), x * 4)
    assert_close(compiled(lambda x: F.gelu(x), options={"disabled_overrides": "cutedsl"})(x), F.gelu(x))
    override("gelu", name="mine", language="cutedsl")(lambda x: x[:1])
    with pytest.raises(OverrideError, match=r"override 'mine'.*returns"):
        compiled(lambda x: F.gelu(x))(x)


@pytest.mark.slow
def test_triton_example(accelerator):
    from examples import triton_rms_norm

    report = triton_rms_norm.main(accelerator)
    assert report.winners("rms_norm") == {"triton_rms_norm": 3}
    assert not report.fallbacks


def test_native_example(device):
    assert native_example.main(device).winners("softsign") == {"native_softsign": 1}


@pytest.mark.skipif(not languages.find_compiler("hipcc"), reason="needs hipcc")
def test_native_example_compiles_for_hip():
    library = foreign.build_native(native_kernel(native_example.SOURCE, "softsign", language="cuda").code, "gfx90a")
    assert b"amdgcn-amd-amdhsa--gfx90a" in Path(library).read_bytes()
    assert "torch" not in subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout


def test_order_example(tmp_path):
    done = run_script(
        tmp_path, (EXAMPLES / "order_from_environment.py").read_text(), env={"INDUCTOR_EXT_OVERRIDE_ORDER": "by_tanh"}
    )
    assert done.stdout.endswith("winner: by_tanh\n")


@pytest.mark.gpu
def test_triton_and_native_overrides_replay_as_one_graph():
    from examples import triton_rms_norm

    triton_rms_norm.register()
    override(native_example.softsign, name="native_softsign")(
        native_kernel(native_example.SOURCE, "softsign", language="cuda")
    )

    def model(x, w):
        return native_example.softsign(triton_rms_norm.rms_norm(x @ w, w[0], 1e-5) @ w)

    fast, w = compiled(model), torch.nn.Parameter(torch.randn(64, 64, device="cuda") / 8, False)
    inputs = [torch.randn(8, 64, device="cuda") for _ in range(8)]
    for x in inputs[:4]:
        fast(x, w)
    with counting() as counts:
        assert_close([fast(x, w) for x in inputs], [model(x, w) for x in inputs])
    assert counts["replays"] == 8 and counts["ops"] == counts["python_ops"] == counts["plain_launches"] == 0
    assert {"native_softsign", "triton_rms_norm"} <= inductor_ext.explain(model)(x, w).winners().keys()


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("helion"), reason="needs helion")
def test_helion_kernel():
    from . import helion_kernels

    override(aten.mul.Tensor, name="helion_mul")(lambda x, y: helion_kernels.difference(x, y))
    x, y = torch.randn(2, 64, 64, device="cuda")
    with counting() as counts:
        assert_close(compiled(lambda x, y: x * y + 1)(x, y), x - y + 1)
    assert counts["python_ops"] == 1
