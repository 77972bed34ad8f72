"""Packages that need no torch, and packages for a GPU that this machine may not have."""

import gc
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

from inductor_ext import PackageError, aoti_compile_and_package, aoti_load_package, standalone
from inductor_ext.wrappers import build

from .helpers import assert_close, run_script
from .test_loading import ROOT
from .test_packages import Module, packaged


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(16, 16), nn.Conv1d(16, 16, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(16, 1, 32, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        return self.layer(self.convolution(self.embedding(tokens).mT).mT)


def tiny():
    torch.manual_seed(0)
    return Tiny().requires_grad_(False), torch.arange(8)[None]


def counting(self, x, counts):
    counts.add_(1)
    self.total.add_(x.sum())
    return {"sum": self.total + 0, "same": x, "rows": x.shape[0], "noise": torch.rand_like(x), "none": None}


def exercise(folder, start=lambda: None):
    """On a real driver, or on a simulated one in a process of its own."""
    (model, tokens), settings = tiny(), {"target": "sm_90", "standalone": True}
    small = export(
        Module(counting, total=torch.zeros(())),
        (torch.ones(3, 4), torch.zeros(2, 3)),
        dynamic_shapes=(({0: Dim("n")}, None),),
    )
    path = aoti_compile_and_package(
        {"model": export(model, (tokens,)), "small": small}, package_path=folder / "a.pt2", **settings
    )
    driver = start()
    loaded = standalone.load(path)
    results = [loaded(loaded.to_device((tokens + shift).numpy())) for shift in range(4)]
    assert_close([torch.from_dlpack(each.cpu()) for each in results], [model(tokens + n) for n in range(4)], atol=5e-3)
    assert loaded.instance.counters()["replays"] > 0
    with pytest.raises(RuntimeError, match=r"input tokens should be int64 of rank 2 on cuda:0, but is .* on cpu"):
        loaded(tokens.numpy())
    loaded = standalone.load(path, "small")
    x = np.arange(20, dtype=np.float32).reshape(4, 5).T[::-1]
    counts = loaded.to_device(np.zeros((2, 3), np.float32))
    first, second = (loaded(loaded.to_device(x), counts) for _ in range(2))
    assert (first["rows"], first["none"], np.from_dlpack(second["sum"].cpu())) == (5, None, 380)
    assert (np.from_dlpack(counts.cpu()) == 2).all() and (np.from_dlpack(first["same"].cpu()) == x).all()
    assert (np.from_dlpack(first["noise"].cpu()) != np.from_dlpack(second["noise"].cpu())).any()
    del loaded, results, counts, first, second
    gc.collect()
    assert not (driver and driver.memory)
    return path


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is used instead")
def test_on_the_simulated_driver(tmp_path):
    script = """
        import pathlib, sys
        from tests.simulator import library
        from tests.test_standalone import exercise

        with library.installed(folder := pathlib.Path(sys.argv[1])) as start:
            exercise(folder, start)
    """
    run_script(tmp_path, script, tmp_path, env=ROOT)


def c_example(folder):
    source = Path(__file__).parent.parent / "examples/run_package.c"
    flags = ["-x", "c", "-std=gnu11", "-Wall", "-Wextra", "-Werror", f"-I{build.INCLUDE}"]
    build.run_compiler([*flags, source, "-o", folder / "run_package", "-ldl"])
    return lambda *args: subprocess.run([folder / "run_package", *args], capture_output=True, text=True, check=False)


@pytest.mark.gpu
def test_from_python_without_torch_and_from_c(tmp_path):
    path, (model, tokens) = exercise(tmp_path), tiny()
    script = """
        import sys, numpy
        sys.modules["torch"] = None
        from inductor_ext import standalone

        model = standalone.load(sys.argv[1])
        print(*numpy.from_dlpack(model(model.to_device(numpy.arange(8)[None])).cpu()).flat[:4])
        assert "libtorch" not in open("/proc/self/maps").read()
    """
    for done in (run_script(tmp_path, script, path), c_example(tmp_path)(path, "8")):
        assert_close(torch.tensor([*map(float, done.stdout.split())]), model(tokens).flatten()[:4], atol=5e-3)
    turned = tokens.cuda().repeat_interleave(2, 1)[:, ::2]
    assert_close(aoti_load_package(path)(turned).cpu(), model(tokens), atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_products_go_to_cublas(tmp_path, dtype):
    def function(self, x):
        y = F.linear(x, self.weight, self.weight[:, 0])
        return y, y.t() @ x, x[None].expand(2, -1, -1) @ self.weight[:6].view(2, 3, -1).mT

    weight = torch.randn(40, 24, device="cuda", dtype=dtype)
    settings = {"dynamic": ({0: Dim("n")},), "tensors": {"weight": weight}, "standalone": True}
    loaded = aoti_load_package(packaged(tmp_path, function, weight[:5].clone(), **settings))
    for rows in (1, 2, 300):
        x = torch.randn(rows, 24, device="cuda", dtype=dtype)
        tolerances = {"rtol": 3e-2, "atol": 1.0} if dtype == torch.bfloat16 else {}
        assert_close(loaded(x), function(Module(function, weight=weight), x), **tolerances)


@pytest.mark.parametrize("target", ["sm_80", "gfx942", pytest.param("gfx950", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_standalone", [False, True])
def test_building_for_an_absent_gpu(tmp_path, target, is_standalone):
    model, tokens = tiny()
    path = aoti_compile_and_package(
        export(model.half(), (tokens,)), package_path=tmp_path / "a.pt2", target=target, standalone=is_standalone
    )
    with zipfile.ZipFile(path) as zipped:
        library = zipped.extract("package/data/aotinductor/model/model.wrapper.so", tmp_path)
        described = json.loads(zipped.read("package/extra/inductor_ext.json"))["models"]["model"]
    assert target.encode() in Path(library).read_bytes() and (b"amdhsa" in Path(library).read_bytes()) == (
        target != "sm_80"
    )
    assert "builtin_attention" in described["overrides"] and not described["ops"]
    assert ("libtorch" in subprocess.check_output(["ldd", library], text=True)) != is_standalone
    with pytest.raises(PackageError, match=f"is for {target}"):
        aoti_load_package(path)
    assert not torch.version.hip


def test_dynamic_sizes_need_no_library(tmp_path):
    def function(self, x):
        tokens = F.conv2d(x, self.weight, padding=1).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    settings = {"dynamic": ({0: Dim.AUTO, 2: Dim.AUTO},), "tensors": {"weight": torch.randn(16, 8, 3, 3).half()}}
    path = packaged(tmp_path, function, torch.randn(2, 8, 6, 5).half(), standalone=True, target="sm_80", **settings)
    with zipfile.ZipFile(path) as zipped:
        described = json.loads(zipped.read("package/extra/inductor_ext.json"))["models"]["model"]
    assert {"builtin_attention", "builtin_convolution"} <= set(described["overrides"]) and not described["ops"]


def test_what_needs_libtorch_is_named(tmp_path):
    with pytest.raises(PackageError, match=r"aten\.linalg_qr\.default: it needs libtorch"):
        packaged(tmp_path, lambda _, x: torch.linalg.qr(x)[0], torch.ones(3, 3), target="sm_90", standalone=True)
    assert not os.listdir(tmp_path)


def test_the_c_example_says_what_is_wrong(tmp_path):
    run, ordinary = c_example(tmp_path), Path(__file__).parent / "data/format1.pt2"
    (tmp_path / "short.pt2").write_bytes(ordinary.read_bytes()[:-500])
    for path, message in (
        (ordinary, "not standalone"),
        (tmp_path / "short.pt2", "truncated"),
        (sys.executable, "truncated"),
    ):
        done = run(path, "8")
        assert done.returncode == 1 and message in done.stderr
    with pytest.raises(PackageError, match="needs torch"):
        standalone.load(ordinary)
