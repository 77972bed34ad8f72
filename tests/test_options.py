import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

import inductor_ext
from inductor_ext import options
from inductor_ext.inductor import settings


def test_precedence(monkeypatch):
    assert options.resolve({}).strict is False
    monkeypatch.setenv("INDUCTOR_EXT_STRICT", " Yes ")
    assert options.resolve({}).strict is True
    with inductor_ext.config.patch(strict=False):
        assert options.resolve({}).strict is False
        assert options.resolve({"strict": True}).strict is True
    assert inductor_ext.config.strict is True


@pytest.mark.parametrize("key", ["cuda_graphs", "CUDA-Graphs", " cuda graphs "])
@pytest.mark.parametrize("value", [False, 0, "OFF", " false"])
def test_spellings(key, value):
    assert options.split({key: value}) == ({"cuda_graphs": False}, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"cudagraphs": False}}, "Did you mean 'cuda_graphs'"),
        ({"options": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"options": {"strict": "maybe"}}, "strict cannot be 'maybe'"),
        ({"options": {"max_fusion_size": "many"}}, "must be of type int"),
        ({"mode": "reduce-overhed"}, "Did you mean 'reduce-overhead'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(torch.sin, backend="inductor_ext", **arguments)(torch.ones(2))


def test_mistakes_in_config_and_environment(monkeypatch):
    with pytest.raises(inductor_ext.OptionError, match="Did you mean 'strict'"):
        inductor_ext.config.strikt = True
    monkeypatch.setenv("INDUCTOR_EXT_CUDA_GRAPHS", "perhaps")
    with pytest.raises(inductor_ext.OptionError, match="INDUCTOR_EXT_CUDA_GRAPHS cannot be 'perhaps'"):
        options.resolve({})


def test_inductors_options_pass_but_for_those_that_we_replace():
    given = {"Max-Fusion-Size": " 8", "triton.cudagraphs": True, "cpp_wrapper": True, "fx_wrapper": "1"}
    patches = settings.patches("Reduce_Overhead", given)
    assert patches["max_fusion_size"] == 8
    assert not (patches["triton.cudagraphs"] or patches["cpp_wrapper"] or patches["fx_wrapper"])


@torch._inductor.config.patch(cpp_wrapper=True)
def test_a_global_wrapper_setting_does_not_reach_inductor():
    before = inductor_ext.counters()
    x = torch.ones(2, 2, requires_grad=True)
    torch.compile(lambda x: x @ x, backend="inductor_ext")(x).backward(torch.ones(2, 2))
    assert (inductor_ext.counters() - before)["calls"] == 2
