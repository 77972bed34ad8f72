"""AMD GPUs, simulated. A process simulates one GPU, so the first test runs the marked ones in new processes."""

import ctypes
import ctypes.util
import os
import subprocess
import sys

import pytest
import torch

import inductor_ext

from .helpers import assert_close, compiled, counting, run_script

on_amd = pytest.mark.skipif(not os.environ.get("SIMULATED_GPU", "").startswith("gfx"), reason="run by test_simulated")
REPLAY = "scalars_change or mutated_input or callers_capture or failed_repointing"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process has one driver")
@pytest.mark.parametrize(
    ("arch", "chosen"),
    [("gfx942", "on_amd"), pytest.param("gfx950", f"on_amd or {REPLAY}", marks=pytest.mark.slow)],
    ids=["gfx942", "gfx950"],
)
def test_simulated(arch, chosen):
    files = [os.path.join(os.path.dirname(__file__), f"test_{name}.py") for name in ("rocm", "replay")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *files,
        "-k",
        f"({chosen}) and not simulated",
    ]
    done = subprocess.run(
        command, env=os.environ | {"SIMULATED_GPU": arch}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:]


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
    model = BertModel(BertConfig(num_hidden_layers=1, **sizes)).eval()
    return lambda x: model(x).last_hidden_state, lambda: torch.randint(50, (1, 9)), "builtin_attention"


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=20, use_cache=False, **sizes)).eval()
    return lambda x: model(x).logits, lambda: torch.randint(20, (1, 1)), "builtin_norm_matvec"


def resnet():
    from timm.models.resnet import Bottleneck

    return Bottleneck(32, 8).eval(), lambda: torch.randn(1, 32, 5, 5), "builtin_convolution"


@on_amd
@pytest.mark.parametrize("make", [bert, llama, resnet])
def test_model_on_amd(driver, make):
    model, new_input, builtin = make()
    fast, inputs = compiled(model), [new_input() for _ in range(4)]
    with torch.no_grad(), counting() as counts:
        assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
        assert inductor_ext.explain(model)(inputs[0]).winners()[builtin]
    assert counts["replays"] >= 3 and counts["repointed_nodes"]
    for kernel, _ in driver.kernels.values():
        assert kernel.metadata.target.arch == os.environ["SIMULATED_GPU"]


@on_amd
def test_library_ops_stay_out_of_recordings_on_amd(driver):
    def model(x):
        return (x @ x @ x @ x).tanh()

    fast, x = compiled(model, options={"disabled_overrides": "builtin"}), torch.randn(8, 8)
    with counting() as counts:
        assert_close([fast(x) for _ in range(3)], [model(x)] * 3)
    assert counts["ops"] == 9


@on_amd
def test_symbols_exist_on_amd(driver):
    compiled(torch.sin)(torch.ones(2))
    name = ctypes.util.find_library("amdhip64")
    assert driver.asked_for >= {"hipModuleLaunchKernel", "hipGraphLaunch", "hipStreamGetCaptureInfo_v2"}
    if name or os.environ.get("CI"):
        library = ctypes.CDLL(name)
        assert [symbol for symbol in driver.asked_for if not hasattr(library, symbol)] == []


BUILD = """
    import pathlib, sys
    from inductor_ext.devices import rocm
    from inductor_ext.wrappers import build, cache
    if sys.argv[2] == "blocked":
        sys.modules["torch.utils.hipify"] = None
    try:
        build.build_runtime(cache.Cache(pathlib.Path(sys.argv[1])), rocm.DEVICE.build_flags(), rocm.TO_HIP)
        print(sys.modules.get("torch.utils.hipify") is not None)
    except build.BuildError as error:
        print(error)
"""


def test_only_a_cold_build_needs_hipify(tmp_path):
    blocked, cold, warm = (run_script(tmp_path, BUILD, tmp_path, how).stdout for how in ("blocked", "free", "free"))
    assert "needs torch.utils.hipify" in blocked
    assert (cold, warm) == ("True\n", "False\n")
