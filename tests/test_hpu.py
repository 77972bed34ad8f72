"""Gaudi, with a stand-in for its bridge and fake tensors."""

import textwrap

import torch

import inductor_ext
from inductor_ext import options
from inductor_ext.inductor import delegation
from inductor_ext.overrides.selection import Selector, State

from .helpers import assert_close, run_script

BRIDGE = """
    import os, time, types, torch

    starts, graphs = [], []

    def init():
        starts.append("HPU_FAILS" not in os.environ)
        time.sleep(0.2)
        if not starts[-1]:
            raise RuntimeError("the card is busy")

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward

    torch._register_device_module("hpu", types.SimpleNamespace(init=init, is_available=lambda: True))
    torch._dynamo.register_backend(backend, name="hpu_backend")
"""
PRELUDE = """
    import concurrent.futures, os, sys, pytest, torch, inductor_ext
    from torch._subclasses import FakeTensorMode

    def on_hpu(function):
        with FakeTensorMode():
            return torch.compile(function, backend="inductor_ext")(torch.empty(4, device="hpu:0"))
"""


def with_bridge(tmp_path, script):
    package = tmp_path / "habana_frameworks"
    package.mkdir()
    (package / "torch.py").write_text(textwrap.dedent(BRIDGE))
    return run_script(tmp_path, textwrap.dedent(PRELUDE) + textwrap.dedent(script)).stdout


def test_eight_threads_start_the_bridge_once(tmp_path):
    script = """
        torch.compile(lambda x: x.t(), backend="inductor_ext")(torch.ones(2, 2))
        assert "habana_frameworks" not in sys.modules
        functions = [eval(f"lambda x: x + {n}") for n in range(8)]
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert all(each.device.type == "hpu" for each in threads.map(on_hpu, functions))
        bridge = sys.modules["habana_frameworks.torch"]
        print(bridge.starts, len(bridge.graphs), inductor_ext.fallbacks())
    """
    assert with_bridge(tmp_path, script) == "[True] 8 []\n"


def test_a_failed_start_is_tried_again_and_overrides_apply(tmp_path):
    script = """
        inductor_ext.override("sin", name="for_hpu", device="hpu")(lambda x: x.cos())
        inductor_ext.override("exp", name="for_cuda", device="cuda")(lambda x: x.tan())
        os.environ["HPU_FAILS"] = "1"
        with pytest.raises(Exception, match="the card is busy"):
            on_hpu(lambda x: x.sin())
        del os.environ["HPU_FAILS"]
        on_hpu(lambda x: x.sin().exp())
        bridge = sys.modules["habana_frameworks.torch"]
        print(bridge.starts, bridge.graphs)
    """
    assert with_bridge(tmp_path, script) == "[False, True] [['aten.cos.default', 'aten.exp.default']]\n"


def test_a_missing_bridge_is_named(tmp_path):
    script = (
        PRELUDE
        + """
    with pytest.raises(Exception) as caught:
        on_hpu(lambda x: x.sin())
    print(caught.value)
    """
    )
    assert "install the package 'habana-torch-plugin'" in run_script(tmp_path, script).stdout


def test_overrides_keep_their_gradients_in_a_vendors_compiler():
    inductor_ext.override("sin", name="mine", backward=lambda gradient, x: 3 * gradient)(lambda x: x * 2)

    def backend(graph, inputs):
        vendor = torch._dynamo.lookup_backend("aot_eager")
        return delegation.compile_with(vendor, graph, inputs, Selector(State.now(options.Options(), ())))

    x = torch.randn(3, requires_grad=True)
    y = torch.compile(lambda x: x.sin(), backend=backend)(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (x * 2, torch.full((3,), 3.0)))
