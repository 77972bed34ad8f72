"""Skips what Inductor does only for its own caches, launchers and probes, and so keeps their files out of a compile."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config, cpu_vec_isa, select_algorithm
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch._inductor.runtime import triton_helpers

from ..wrappers import build

aten = torch.ops.aten
_lazy_init = functools.cache(joint_graph.lazy_init.__wrapped__)  # so that Inductor's own still runs when it is needed


@functools.cache
def _compiler_accepts(flags: str) -> bool:
    try:
        build.run_compiler([*flags.split(), "-fsyntax-only", "-x", "c++", os.devnull])
    except build.BuildError:
        return False
    return True


def _check_build(isa: Any, code: str) -> bool:
    """Inductor has asked the processor by now. It would also build a program, and load it in a new Python."""
    return _compiler_accepts(isa._arch_flags)


def _joint_passes(graph: Any, *args: Any, **kwargs: Any) -> Any:
    """The patterns that find attention take a while to load, and each has a softmax and a batched product."""
    with contextlib.ExitStack() as stack:
        if not all(
            graph.graph.find_nodes(op="call_function", target=op) for op in (aten.bmm.default, aten.amax.default)
        ):
            stack.enter_context(mock.patch.object(fuse_attention, "_sfdp_init", lambda *_: None))
            stack.enter_context(mock.patch.object(joint_graph, "lazy_init", _lazy_init))
        return joint_graph.joint_graph_passes(graph, *args, **kwargs)


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(cpu_vec_isa.VecISA, "check_build", _check_build))
        stack.enter_context(mock.patch.object(torch.utils._triton, "triton_hash_with_backend", lambda: "inductor_ext"))
        stack.enter_context(mock.patch.object(compile_fx, "joint_graph_passes", _joint_passes))
        if sys.modules.get("triton"):  # starting its driver builds a C module
            stack.enter_context(mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None))
        stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        if not config.coordinate_descent_tuning:
            stack.enter_context(config.patch(autotune_local_cache=False))
        yield


def untimed_templates() -> contextlib.AbstractContextManager[Any]:
    """A template is first written to a file and imported, so that it could be timed."""
    module = types.SimpleNamespace(__file__="", key="")
    return mock.patch.object(select_algorithm, "PyCodeCache", types.SimpleNamespace(load=lambda *_, **__: module))
