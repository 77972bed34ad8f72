"""A warm start is one look-up, and never finds what is stale, damaged or someone else's."""

import concurrent.futures
import contextlib
import errno
import io
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

import inductor_ext
from inductor_ext import progress
from inductor_ext.inductor import store, workers
from inductor_ext.wrappers import cache as files
from inductor_ext.wrappers.cache import Cache

from .helpers import assert_close, compiled, counting, run_script


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cache folder that has only what a machine builds once."""
    compiled(lambda x: x + 1, options={"fx_graph_cache": False})(torch.ones(2))
    cache = Cache(tmp_path / "cache/inductor_ext")
    for path, _ in workers.cache().files():
        if path.name.startswith(("adapter", "runtime", "prefix")):
            os.link(path, cache.root / path.name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache.root.parent))
    return cache.root


def hits(function, *args, **kwargs):
    """Compiles as a new process would, compares with eager, and says how many graphs came from the cache."""
    torch.compiler.reset()
    with counting() as counts:
        assert_close(compiled(function, **kwargs)(*args), function(*args))
    return counts["cache_hits"]


def product(x):
    return x @ x.t()


def test_what_the_key_covers(folder):
    x = torch.randn(200, 200)
    trials = [
        (product, x, {}, contextlib.nullcontext),
        (lambda x: x.t() @ x, x, {}, contextlib.nullcontext),
        (product, x.t(), {}, contextlib.nullcontext),
        (product, x.double(), {}, contextlib.nullcontext),
        (product, x, {"options": {"epilogue_fusion": False}}, contextlib.nullcontext),
        (product, x, {"options": {"disabled_overrides": "builtin"}}, contextlib.nullcontext),
        (product, x, {}, lambda: torch.autocast("cpu", torch.bfloat16)),
        (product, x, {}, lambda: torch.compiler.config.patch(cache_key_tag="other")),
    ]
    for expected in (0, 1):
        for function, value, kwargs, context in trials:
            with context():
                assert hits(function, value, **kwargs) == expected


def test_a_hit_keeps_mutation_and_aliasing(folder):
    def function(x, y):
        x.mul_(2)
        return x[1], y.t()

    for expected in (0, 1):
        torch.compiler.reset()
        x, y = torch.ones(2, 2), torch.ones(2, 3)
        with counting() as counts:
            row, turned = compiled(function)(x, y)
        assert (counts["cache_hits"], x.sum(), x._version) == (expected, 8, 1)
        assert row._base is x and turned._base is y


@pytest.mark.parametrize("condition", [lambda rows: rows < 8, lambda rows: rows == 4])
def test_a_hit_reinstalls_the_guards(folder, condition):
    inductor_ext.override("mm", name="marked", cond=lambda a, b: condition(a.shape[0]))(lambda a, b: torch.ones_like(a))
    for first, second, expected in [(4, 9, 0), (4, 9, 2), (9, 4, 2)]:
        torch.compiler.reset()
        fast = compiled(lambda x, w: x @ w, dynamic=True)
        with counting() as counts:
            for rows in (first, second):
                assert fast(torch.zeros(rows, 2), torch.eye(2))[0, 0] == condition(rows)
        assert counts["cache_hits"] == expected


def test_a_guard_on_32_bit_indices_is_kept(driver):
    x, asked = torch.ones(4, 5), []
    with (
        mock.patch.multiple(store, load=lambda *_: None, save=lambda key, guards, *rest: asked.append(guards)),
        mock.patch("inductor_ext.inductor.entry._key", lambda *_: "key"),
    ):
        compiled(lambda x: x + 1, dynamic=True)(x)
    assert eval(asked[0], {"L": {"t0": 4, "t1": 5}}) and not eval(asked[0], {"L": {"t0": 1 << 16, "t1": 1 << 16}})


def test_training_is_cached_and_may_retain_its_graph(folder):
    def function(x):
        return (x @ x).softmax(1) @ x

    x = torch.randn(130, 130, requires_grad=True)
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    for found in (0, 1):
        torch.compiler.reset()
        with counting() as counts:
            fast = compiled(function)
            assert_close(torch.autograd.grad(fast(x).sum(), x)[0], expected, atol=1e-3)
            loss = fast(x).sum()
            for _ in range(2):
                assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected, atol=1e-3)
        assert counts["cache_hits"] == found


def test_a_forward_pass_that_was_never_followed_by_a_backward_one(folder):
    x = torch.randn(200, 200, requires_grad=True)
    hits(product, x)
    torch.compiler.reset()
    with mock.patch("inductor_ext.inductor.graphs.GraphCompiler.code", side_effect=AssertionError):
        result = compiled(product)(x)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, product(x))))


def test_a_custom_op_that_starts_to_mutate(folder):
    for mutates in (False, True):
        torch.compiler.reset()

        @torch.library.custom_op("caches::step", mutates_args=["x"] * mutates)
        def step(x: torch.Tensor) -> torch.Tensor:
            return (x.add_(1) if mutates else x).clone()  # noqa: B023

        step.register_fake(torch.empty_like)
        x = torch.zeros(2)
        assert compiled(lambda x: (x.clone(), step(x)))(x)[0].sum() == 0 and x.sum() == 2 * mutates


def test_damaged_files_are_rebuilt(folder):
    def function(x):
        return x.sin() + 1

    x = torch.randn(5)
    hits(function, x)
    for damage in (lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), lambda data: b""):
        for path in folder.parent.rglob("*"):
            if path.is_file() and path.stat().st_nlink == 1:
                data = path.read_bytes()
                path.unlink()  # this process has some of them mapped
                path.write_bytes(damage(data))
        assert [hits(function, x), hits(function, x)] == [0, 1]


def test_a_full_folder(folder):
    write = files._write

    def full(path, data):
        if path.parent == folder:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    before = set(folder.iterdir())
    with mock.patch.object(files, "_write", full):
        assert [hits(torch.cos, torch.randn(5)) for _ in range(2)] == [0, 1]
    assert {path.suffix for path in set(folder.iterdir()) - before} <= {".lock"}


def test_the_folder_is_private(tmp_path):
    (tmp_path / "open").mkdir()
    Cache(tmp_path / "open").write("file", b"planted")
    assert (tmp_path / "open").stat().st_mode & 0o777 == 0o700
    (tmp_path / "open").chmod(0o777)
    assert Cache(tmp_path / "open").read("file") is None
    (tmp_path / "file").write_text("not a folder")
    unusable = Cache(tmp_path / "file/cache")
    unusable.write("file", b"kept")
    assert unusable.read("file") == b"kept"


def test_the_least_recently_used_files_go(tmp_path):
    cache = Cache(tmp_path)
    for age, name in enumerate(["new", "used", "old", "draft-of-a-killed-writer"]):
        os.utime(cache.write(name, bytes(1000)), (time.time() - 100 * (age + 1),) * 2)
    os.utime(tmp_path / "used", (0, 0))
    cache.read("used")
    cache.trim(2500)
    assert {path.name for path in tmp_path.iterdir()} == {"new", "used"}


@pytest.mark.parametrize(("text", "size"), [("500MB", 500 << 20), (" 1.5 g ", 3 << 29), ("2GiB", 2 << 30), ("0", 0)])
def test_the_size_limit_as_typed(monkeypatch, text, size):
    monkeypatch.setenv("INDUCTOR_EXT_CACHE_SIZE", text)
    assert store.size_limit() == size
    monkeypatch.setenv("INDUCTOR_EXT_CACHE_SIZE", "lots")
    with pytest.raises(inductor_ext.OptionError, match="INDUCTOR_EXT_CACHE_SIZE"):
        store.size_limit()


def test_the_command_shows_and_clears(folder):
    hits(product, torch.randn(200, 200))
    shown, cleared = (
        subprocess.check_output([sys.executable, "-m", "inductor_ext", "cache", *more], text=True)
        for more in ([], ["clear"])
    )
    assert str(folder) in shown and "compiled graphs" in shown
    assert "0.0 MB in use" in cleared and not list(workers.cache().files())


SCRIPT = """
    import os, pathlib, sys, torch

    def function(x):
        return (x @ x).sin()

    parcel = pathlib.Path(sys.argv[1])
    if parcel.exists():
        assert torch.compiler.load_cache_artifacts(parcel.read_bytes())
    x = torch.randn(4, 4, requires_grad=True)
    fast = torch.compile(function, backend="inductor_ext")
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (fast, function)))
    if parcel.name != "none" and not parcel.exists():
        parcel.write_bytes(torch.compiler.save_cache_artifacts()[0])
    counts = sys.modules["inductor_ext"].counters()
    print(counts["compiles"], counts["cache_hits"], "torch._inductor.lowering" in sys.modules)
"""


def test_a_warm_start_loads_no_compiler_and_may_move(folder, tmp_path):
    assert run_script(tmp_path, SCRIPT, tmp_path / "parcel").stdout == "1 0 True\n"
    moved = shutil.move(folder.parent, tmp_path / "moved naïve folder")
    for cache, parcel in ((moved, "none"), (tmp_path / "empty", "parcel")):
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "CXX": "false"}
        assert run_script(tmp_path, SCRIPT, tmp_path / parcel, env=environment).stdout == "0 1 False\n"


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_processes_compile_at_once(folder, tmp_path, count):
    def run(index):
        (own := tmp_path / str(index)).mkdir()
        return run_script(own, SCRIPT, "none").stdout

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        assert len(list(threads.map(run, range(count)))) == count
    assert run(count) == "0 1 False\n"


def shifted(x):
    return torch.relu(x.add_(1))


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile_checks_its_overrides():
    def register(scale):
        inductor_ext.override("relu", name="scaled")(lambda x: x * scale)

    register(2)
    function = compiled(shifted, fullgraph=True).aot_compile(((torch.ones(3),), {}))
    data = type(function).serialize(function)
    data = getattr(data, "serialized_data", data)
    loaded = torch.compiler.load_compiled_function(io.BytesIO(data))
    x = torch.ones(3)
    assert loaded(x).tolist() == [4] * 3 and x.tolist() == [2] * 3
    register(3)
    for use in (lambda: loaded(x), lambda: torch.compiler.load_compiled_function(io.BytesIO(data))):
        with pytest.raises(inductor_ext.OverrideError, match="other overrides"):
            use()


def test_a_precompiled_frame_sees_a_parameter_unfrozen(folder, tmp_path):
    def storable(guards):
        others = set(torch._dynamo.guards.CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
        return [not (each.is_global or others & {each.guard_type, *each.derived_guard_types}) for each in guards]

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 4)), torch.ones(2, 4)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        function = compiled(lambda model, x: model(x), fullgraph=True, options={"guard_filter_fn": storable})
        function.aot_compile(((model, x), {})).save_compiled_function(str(tmp_path / "frame"))
    loaded = torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "frame").read_bytes()))
    for _ in range(3):
        assert_close(loaded(model, x), model(x))
    model.requires_grad_()
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(model, x)


def test_precompile_skips_tracing_until_an_override_changes(folder, tmp_path):
    script = """
        import sys, torch, inductor_ext

        torch._dynamo.config.caching_precompile = True
        scale = int(sys.argv[1])
        inductor_ext.override("relu", name="scaled")(lambda x: x * scale)

        def function(x):
            return torch.relu(x)

        result = torch.compile(function, backend="inductor_ext")(torch.ones(3))
        torch.compiler.save_cache_artifacts()
        counts = inductor_ext.counters()
        print(int(result[0]), counts["compiles"] + counts["cache_hits"])
    """
    assert [run_script(tmp_path, script, scale).stdout for scale in (2, 2, 3)] == ["2 1\n", "2 0\n", "3 1\n"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.shown("tracing"):
        progress.now("lowering")
        deadline = time.monotonic() + (20 if is_terminal else 0.3)
        while "lowering" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
    assert ("inductor_ext: lowering" in stream.getvalue()) == is_terminal
    assert is_terminal or not stream.getvalue()
