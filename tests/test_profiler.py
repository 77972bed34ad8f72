"""What a trace shows."""

import pytest
import torch

import inductor_ext

from .helpers import compiled, counting, mlp


def traced(function):
    with torch.profiler.profile(acc_events=True) as profile:
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return [(event.device_type.name, event.name) for event in profile.events()]


def test_each_graph_is_a_named_range(accelerator):
    fast, x = compiled(mlp(accelerator)), torch.randn(4, 32, device=accelerator)
    for _ in range(3):
        fast(x)
    with counting() as counts:
        events = traced(lambda: fast(x))
    assert counts["replays"] == 1
    assert sum(name.startswith("inductor_ext inference ") for device, name in events if device == "CPU") == 1
    if accelerator == "cuda":
        assert sum("addmm" in name and "tanh" in name for device, name in events if device == "CUDA") == 3


@pytest.mark.gpu
def test_two_markers_build_one_kernel(monkeypatch):
    import triton

    built = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: built.append(details))
    events = traced(lambda: [inductor_ext.profiler.marker() for _ in range(2)])
    assert events.count(("CUDA", "inductor_ext_marker")) == 2
    assert len(built) == 1
