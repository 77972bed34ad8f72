"""What a Program cannot express runs on the stock wrapper, and stock Inductor is otherwise left alone."""

import logging
import logging.handlers

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.codegen import common

import inductor_ext

from .helpers import assert_close, compiled, counting, run_script


def prints(x):
    torch.ops.higher_order.print("x is {x}", x=x)
    return x @ x


@pytest.fixture
def warnings():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("inductor_ext").addHandler(handler)
    yield handler.buffer
    logging.getLogger("inductor_ext").removeHandler(handler)


@torch._inductor.config.patch(force_disable_caches=True)
def test_fallback_is_typed_and_logged_once(warnings, capfd):
    x = torch.ones(2, 2)
    fast = torch.compile(prints, backend="inductor_ext", fullgraph=True)
    with counting() as counts:
        assert_close([fast(x), fast(x)], [x @ x] * 2)
    assert counts["calls"] == 0
    assert capfd.readouterr().out.count("x is") == 2
    assert inductor_ext.fallbacks()[-1].reason is inductor_ext.FallbackReason.OP
    assert len(warnings) == 1


def test_strict_points_at_the_users_line():
    with pytest.raises(BackendCompilerFailed, match=r"test_fallback.py:\d+: torch.ops.higher_order.print") as caught:
        compiled(prints, fullgraph=True)(torch.ones(2, 2))
    assert caught.value.inner_exception.fallback.reason is inductor_ext.FallbackReason.OP


def test_no_compiler(monkeypatch, warnings):
    monkeypatch.setenv("CXX", "no-such-compiler")
    x = torch.ones(2, 2)
    for function in (lambda x: x @ x, lambda x: x.t() @ x):
        assert_close(torch.compile(function, backend="inductor_ext")(x), x @ x)
    assert ["install g++" in record.getMessage() for record in warnings] == [True]


def test_stock_shares_a_process_and_a_cache_folder():
    def function(x):
        return x @ x @ x

    common.init_backend_registration()
    before = dict(common.device_codegens), torch._inductor.config.get_config_copy(), torch.compiler.config.cache_key_tag
    for backend, calls in [("inductor", 0), ("inductor_ext", 2)] * 2:
        torch.compiler.reset()
        x = torch.eye(3, requires_grad=True)
        with counting() as counts:
            torch.compile(function, backend=backend)(x).backward(torch.eye(3))
        assert counts["calls"] == calls
        assert_close(x.grad, 3 * torch.eye(3))
        if backend == "inductor":
            before = (before[0], torch._inductor.config.get_config_copy(), before[2])
        assert (
            dict(common.device_codegens),
            torch._inductor.config.get_config_copy(),
            torch.compiler.config.cache_key_tag,
        ) == before


def test_found_without_an_import_and_imported_without_the_compiler(tmp_path):
    run_script(
        tmp_path,
        """
        import sys, torch
        assert "inductor_ext" in torch.compiler.list_backends() and "inductor_ext" not in sys.modules
        assert torch.compile(torch.mm, backend="inductor_ext")(torch.eye(2), torch.eye(2)).sum() == 2
        assert sys.modules["inductor_ext"].counters()["calls"] == 1
        """,
    )
    run_script(
        tmp_path,
        """
        import sys, inductor_ext, inductor_ext.codegen, inductor_ext.wrappers.build
        assert not {"torch", "triton"} & sys.modules.keys()
        """,
    )
