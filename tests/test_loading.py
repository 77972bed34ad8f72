"""Nothing is loaded before it is needed. Each test has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .helpers import run_script

ROOT = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])}


def test_what_an_import_and_a_compile_load(tmp_path):
    script = """
        import contextlib, sys, torch

        def loaded(*names):
            return [name for name in sys.modules if name.startswith(names)]

        import inductor_ext
        VENDORS = "torch.utils.hipify", "habana_frameworks", "inductor_ext.devices.hpu"
        assert not loaded("triton", "torch._dynamo", "torch._inductor", "sympy", *VENDORS), loaded(*VENDORS)
        assert not torch.cuda.is_initialized()
        fast = torch.compile(lambda x: (x @ x).sin(), backend="inductor_ext", options={"strict": True})
        fast(torch.ones(2, 2))
        assert not loaded("inductor_ext.kernels.common", *VENDORS) and not torch.cuda.is_initialized()
        from tests.simulator import simulated_gpu
        with contextlib.nullcontext() if torch.cuda.is_available() else simulated_gpu():
            fast(torch.ones(3, 3, dtype=torch.half, device="cuda" if torch.cuda.is_available() else "cpu"))
        print(loaded(*VENDORS), inductor_ext.counters()["plain_launches"] > 0)
    """
    assert run_script(tmp_path, script, env=ROOT).stdout == "[] True\n"


def test_a_compile_reads_no_deprecated_setting(tmp_path):
    script = """
        import torch

        x = torch.ones(3, requires_grad=True)
        torch.compile(lambda x: x.sin(), backend="inductor_ext", options={"strict": True})(x).sum().backward()
    """
    assert "is deprecated and does not" not in run_script(tmp_path, script).stderr


def test_without_triton(tmp_path):
    script = """
        import sys
        sys.modules["triton"] = None
        import pytest, torch, inductor_ext
        from inductor_ext.inductor import host

        x = torch.randn(4, 4)
        fast = torch.compile(lambda x: (x @ x).relu(), backend="inductor_ext", options={"strict": True})
        torch.testing.assert_close(fast(x), (x @ x).relu())
        for needs_it in (inductor_ext.profiler.marker, lambda: host.prepare(gpu=True)):
            with pytest.raises(ImportError, match="'triton'"):
                needs_it()
        print(inductor_ext.counters()["calls"])
    """
    assert run_script(tmp_path, script).stdout == "1\n"


def doctor(*arguments, **env):
    command = [sys.executable, "-m", "inductor_ext", "doctor", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)


def test_doctor_runs_a_model():
    done = doctor("--run")
    assert done.returncode == 0, done.stdout + done.stderr
    for part in (torch.__version__, "C++ compiler", "language helion", "cache", "run on cpu        matches eager"):
        assert part in done.stdout


@pytest.mark.parametrize(("compiler", "remedy"), [("no-such-compiler", "install g++"), ("false", "C++20")])
def test_doctor_says_what_to_do(compiler, remedy):
    done = doctor(CXX=compiler)
    assert done.returncode == 1 and remedy in done.stdout
