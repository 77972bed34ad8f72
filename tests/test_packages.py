"""Packages, through this project's loader and through torch's."""

import collections
import concurrent.futures
import copy
import json
import os
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import inductor_ext
from inductor_ext import PackageError, aoti_compile_and_package, aoti_load_package
from inductor_ext.inductor import repeats, shortcuts, targets

from .helpers import assert_close, run_script
from .test_blocks import WIDTH, Layer, Stack

FORMAT_1 = Path(__file__).parent / "data/format1.pt2"


def stock_load(path, name="model"):
    with shortcuts.applied():  # its probe of the processor takes many seconds
        return torch._inductor.package.load_package(str(path), name)


@pytest.fixture(params=[aoti_load_package, stock_load], ids=["ours", "torch"])
def load(request):
    import torch._inductor.package  # noqa: F401

    return request.param


class Module(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(self, *args)


def packaged(tmp_path, function, *args, dynamic=None, tensors=None, **kwargs):
    program = export(Module(function, **tensors or {}), args, dynamic_shapes=dynamic and (dynamic,))
    return aoti_compile_and_package(program, package_path=tmp_path / "model.pt2", **kwargs)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden, self.head = (
            nn.Embedding(300, 64),
            nn.Linear(64, 64),
            nn.Linear(64, 300, bias=False),
        )
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, extra, *, scale, mode="soft"):
        self.calls += 1
        hidden = F.gelu(self.hidden(self.embedding(tokens))) * scale + extra["shift"][::2, None] + extra["pair"][1]
        return {"logits": self.head(hidden).softmax(-1), "rest": [self.calls.clone(), None]}


def tied_inputs(rows, device="cpu"):
    with torch.device(device):
        extra = {"shift": torch.randn(2 * rows, 64), "pair": (torch.randn(3), torch.randn(5, 64))}
        return (torch.randint(300, (rows, 5)), extra), {"scale": torch.randn(64), "mode": "soft"}


def export_tied(model, device="cpu"):
    rows = Dim("rows", min=3, max=40)
    shapes = {"tokens": {0: rows}, "extra": {"shift": {0: 2 * rows}, "pair": (None, None)}, "scale": None, "mode": None}
    return export(model, *tied_inputs(4, device), dynamic_shapes=shapes)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tied(request, tmp_path_factory):
    model = Tied().to(request.param).requires_grad_(False)
    path = tmp_path_factory.mktemp("a 'naïve' $(folder)") / "tied.pt2"
    assert aoti_compile_and_package(export_tied(model, request.param), package_path=path) == str(path)
    return collections.namedtuple("Tied", "model path device")(model, path, request.param)


def test_it_matches_eager(tied, load):
    loaded, model = load(tied.path), copy.deepcopy(tied.model)
    kept = []
    for rows in (3, 40, 7, 7, 7, 7):
        args, kwargs = tied_inputs(rows, tied.device)
        kept.append((loaded(*args, **kwargs), model(*args, **kwargs)))
    assert_close(*zip(*kept, strict=True))
    assert zipfile.ZipFile(tied.path).getinfo("package/data/constants/weights.bin").file_size < 2 * 300 * 64 * 4


def test_other_strides_give_the_right_numbers(tied, load):
    (tokens, extra), kwargs = tied_inputs(6, tied.device)
    tokens = tokens.t().contiguous().t()
    extra = {
        "shift": extra["shift"][:1].expand(12, 64),
        "pair": (extra["pair"][0], extra["pair"][1].repeat(1, 2)[:, 1:65]),
    }
    kwargs["scale"] = kwargs["scale"].repeat(2)[1:65]
    assert_close(load(tied.path)(tokens, extra, **kwargs), copy.deepcopy(tied.model)(tokens, extra, **kwargs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.int(), r"input tokens should be int64 of rank 2 on c\S+, but is int32\[6, 5\]"),
        (lambda x: x[None], r"input tokens should be int64 of rank 2 .* but is int64\[1, 6, 5\]"),
        (lambda x: x.to("meta"), "input tokens should be .* but is .* on another device"),
        (lambda x: x.to_sparse(), "input tokens should be a dense tensor"),
        (lambda x: x[:, :4], "input tokens: dimension 1 should be 5, but is 4"),
        (lambda x: x[:2], "input tokens: dimension 0 should be from 3 to 40, but is 2"),
        (lambda x: x.repeat(7, 1), "input tokens: dimension 0 should be from 3 to 40, but is 42"),
        (lambda x: x[:5], r"input extra\['shift'\]: dimension 0 should be 10, to go with input tokens, .* but is 12"),
    ],
)
def test_a_wrong_input_is_named(tied, load, change, message):
    loaded, ((tokens, extra), kwargs) = load(tied.path), tied_inputs(6, tied.device)
    with pytest.raises(RuntimeError, match=message):
        loaded(change(tokens), extra, **kwargs)
    assert loaded(tokens, extra, **kwargs)["rest"][0] == 1


def test_the_signature_is_checked(tied):
    loaded, ((tokens, extra), kwargs) = aoti_load_package(tied.path), tied_inputs(6, tied.device)
    assert loaded(mode="soft", extra=extra, scale=kwargs["scale"], tokens=tokens)["logits"].shape == (6, 5, 300)
    for call, kind, message in [
        (lambda: loaded(tokens, **kwargs), TypeError, r"takes \(tokens, extra, scale, mode\)"),
        (lambda: loaded(tokens, {**extra, "more": 1}, **kwargs), TypeError, "input extra should be a mapping with"),
        (lambda: loaded(tokens.tolist(), extra, **kwargs), TypeError, "input tokens should be a plain tensor"),
        (lambda: loaded(tokens, extra, **kwargs | {"mode": "hard"}), ValueError, "input mode was fixed .* 'soft'"),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize("user_managed", [False, True])
def test_load_constants(tied, load, user_managed):
    loaded, other, (args, kwargs) = load(tied.path), Tied().to(tied.device), tied_inputs(6, tied.device)
    assert set(loaded.get_constant_fqns()) == other.state_dict().keys()
    state = copy.deepcopy(other).state_dict()
    for wrong, message in [
        ({"hidden.bias": state["hidden.bias"][:3]}, r"hidden.bias should be float32\[64\]"),
        ({}, "missing"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            loaded.load_constants({"calls": state["calls"] + 9, **wrong}, check_full_update=not wrong)
    for _ in range(3):
        loaded(*args, **kwargs)
    loaded.load_constants(state, check_full_update=True, user_managed=user_managed)
    assert_close(loaded(*args, **kwargs), other(*args, **kwargs))
    assert state["calls"] == user_managed


def test_an_inactive_set_of_weights(tied):
    import torch._inductor.package

    loaded, (args, kwargs) = stock_load(tied.path), tied_inputs(6, tied.device)
    runner = loaded.loader
    before = loaded(*args, **kwargs)["logits"]
    runner.load_constants({"hidden.bias": torch.ones(64, device=tied.device)}, True, False, False)
    assert_close(loaded(*args, **kwargs)["logits"], before)


def test_threads_share_a_model(tied):
    loaded, calls = aoti_load_package(tied.path), [tied_inputs(3 + index % 4, tied.device) for index in range(64)]

    def call(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if tied.device == "cuda" else None):
            logits = loaded(*inputs[0], **inputs[1])["logits"].cpu()
        torch.get_device_module(tied.device).synchronize()
        return logits

    torch.get_device_module(tied.device).synchronize()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call, calls))
    assert_close(results, [copy.deepcopy(tied.model)(*args, **kwargs)["logits"].cpu() for args, kwargs in calls])


def test_torch_loads_it_with_nothing_else_installed(tied, tmp_path):
    script = """
        import sys
        sys.modules["inductor_ext"] = sys.modules["triton"] = None
        import torch
        inputs, expected = torch.load(sys.argv[2])
        outputs = torch._C._aoti.AOTIModelPackageLoader(sys.argv[1], "model", False, 1, -1).run(inputs)
        torch.testing.assert_close(outputs[0], expected, rtol=1e-3, atol=1e-4)
    """
    args, kwargs = tied_inputs(6, tied.device)
    flat = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    torch.save((flat, copy.deepcopy(tied.model)(*args, **kwargs)["logits"]), tmp_path / "case")
    assert not run_script(tmp_path, script, tied.path, tmp_path / "case", env={"CXX": "false", "PATH": ""}).stderr


def test_our_loader_imports_no_compiler_and_inspect_no_torch(tied, tmp_path):
    script = """
        import sys, inductor_ext.__main__
        sys.argv.insert(1, "inspect")
        inductor_ext.__main__.main()
        assert "torch" not in sys.modules and "memfd" not in open("/proc/self/maps").read()
        inductor_ext.aoti_load_package(sys.argv[2])
        assert not {"torch._dynamo", "torch._inductor", "triton", "sympy"} & sys.modules.keys()
    """
    text = run_script(tmp_path, script, tied.path).stdout
    for part in (
        "format 1",
        "target ",
        "tokens: int64[s",
        "from 3 to 40",
        "mode: always 'soft'",
        "_fused_",
        "overrides",
    ):
        assert part in text


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(*change(name, old.read(name)))
    return target


def test_a_damaged_package_is_refused(tied, load, tmp_path):
    data = tied.path.read_bytes()
    for damaged in (data[: len(data) // 2], data[:-3], b"", data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]):
        (tmp_path / "damaged.pt2").write_bytes(damaged)
        with pytest.raises(PackageError if load is aoti_load_package else RuntimeError):
            load(tmp_path / "damaged.pt2")


def test_a_newer_format_and_a_hostile_name(tied, tmp_path):
    newer = rewritten(
        tied.path, tmp_path / "newer.pt2", lambda name, data: (name, data.replace(b'"format": 1', b'"format": 99'))
    )
    with pytest.raises(PackageError, match=r"format 99.*upgrade"):
        aoti_load_package(newer)
    hostile = rewritten(
        tied.path, tmp_path / "a.pt2", lambda name, data: ("../escaped" if name.endswith(".cpp") else name, data)
    )
    aoti_load_package(hostile)
    assert {path.name for path in tmp_path.iterdir()} == {"newer.pt2", "a.pt2"} and not (
        tmp_path / "../escaped"
    ).exists()
    with pytest.raises(PackageError, match="no model 'modle', but model"):
        aoti_load_package(tied.path, "modle")
    with pytest.raises(PackageError, match="cannot be loaded on meta"):
        aoti_load_package(tied.path, device=" META ")


def test_another_instruction_set(tmp_path, load):
    vector_unit = targets.Target.vector_unit

    def with_a_rare_feature(target):
        context = vector_unit(target)
        return mock.MagicMock(
            __enter__=lambda _: [*context.__enter__(), "xop"], __exit__=lambda _, *error: context.__exit__(*error)
        )

    with mock.patch.object(targets.Target, "vector_unit", with_a_rare_feature):
        path = packaged(tmp_path, lambda _, x: x.sin(), torch.ones(4))
    with pytest.raises(RuntimeError, match="instruction set xop"):
        load(path)


def test_several_models_share_their_weights(tmp_path, load):
    weight, x = torch.randn(200, 200), torch.randn(200, 200)
    functions = {"left": lambda self, x: x @ self.weight, "right": lambda self, x: self.weight[1:] @ x}
    programs = {name: export(Module(function, weight=weight), (x,)) for name, function in functions.items()}
    path = aoti_compile_and_package(programs, package_path=tmp_path / "new folder/two.pt2")
    assert_close([load(path, name)(x) for name in functions], [x @ weight, weight[1:] @ x])
    assert zipfile.ZipFile(path).getinfo("package/data/constants/weights.bin").file_size == weight.nbytes


def library_ops(self, x, index):
    values, order = x.sort(dim=1, descending=True, stable=True)
    image = F.conv2d(x[None, None], self.kernel, padding=1)[0, 0]
    put = x.index_put((index[:2],), x[:2].sum(0), accumulate=True)
    return (
        values,
        order,
        image,
        put,
        torch.baddbmm(x[None], x[None], x[None], beta=0.5, alpha=2),
        torch.linalg.qr(x, "r")[1].abs(),
    )


def control_flow(self, x, index):
    picked = x[x > 0]
    count, total = torch.while_loop(lambda n, t: n < 3, lambda n, t: (n + 1, t @ x), (index[0] * 0, x + 1))
    return picked * 2, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), count, total


def aliases(self, x, index):
    index.mul_(2)
    y = x + torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0], device=x.device)
    return x, y, y, y[1:].t(), y.view(torch.int32), self.kernel, index


@pytest.mark.parametrize("function", [library_ops, control_flow, aliases])
def test_kinds_of_program(tmp_path, device, function):
    def inputs():
        return torch.randn(5, 5, device=device), torch.arange(8, device=device)[::2] % 5

    model = Module(function, kernel=torch.randn(1, 1, 3, 3, device=device))
    loaded = aoti_load_package(packaged(tmp_path, function, *inputs(), tensors={"kernel": model.kernel}))
    for _ in range(3):
        ours, theirs = (args := inputs()), copy.deepcopy(args)
        assert_close((loaded(*ours), ours), (model(*theirs), theirs), rtol=1e-2, atol=1e-2)


def test_a_decomposed_and_saved_program(tmp_path):
    def function(self, x, y):
        self.total.add_(x.sum())
        y.add_(1)
        return (x[:, 0] * self.total if x.shape[0] % 2 == 0 else x), x.shape[0] + 1, 2.5

    args = torch.ones(4, 2), torch.ones(3, 2)
    program = export(Module(function, total=torch.zeros(())), args, dynamic_shapes=(({0: Dim.AUTO}, None),))
    torch.export.save(program.run_decompositions(), tmp_path / "saved.pt2")
    loaded = aoti_load_package(
        aoti_compile_and_package(torch.export.load(tmp_path / "saved.pt2"), package_path=tmp_path / "a.pt2")
    )
    x, y = torch.ones(6, 2), torch.zeros(3, 2)
    (first, *rest), second = loaded(x, y), loaded(x, y)[0]
    assert (first[0], second[0], y[0, 0], rest) == (12, 24, 2, [7, 2.5])
    with pytest.raises(RuntimeError, match=r"built for sizes with .* \(input args_?\S*: dimension 0\) is 5"):
        loaded(x[:5], y)
    with pytest.raises(RuntimeError, match="is written, so it cannot share memory"):
        loaded(x, x[:3])


@pytest.mark.parametrize("rows", [0, 1])
def test_sizes_below_two(tmp_path, rows):
    weight = torch.randn(8, 8)
    path = packaged(
        tmp_path,
        lambda self, x: (x @ self.w).relu() @ self.w,
        torch.ones(3, 8),
        dynamic=({0: Dim("n")},),
        tensors={"w": weight},
    )
    x = torch.randn(rows, 8)
    assert_close(aoti_load_package(path)(x), (x @ weight).relu() @ weight)


def test_repeated_blocks_and_replay(tmp_path, device):
    model, x = Stack(Layer() for _ in range(4)).to(device), torch.randn(1, 3, WIDTH, device=device)
    with mock.patch.multiple(repeats, BLOCK_COST=0, CALL_COST=0):
        path = aoti_compile_and_package(export(model, (x,)), package_path=tmp_path / "model.pt2")
    loaded = aoti_load_package(path)
    assert_close([loaded(x + n) for n in range(4)], [model(x + n) for n in range(4)])
    assert "block0_" in zipfile.ZipFile(path).read("package/extra/inductor_ext.json").decode()
    assert (loaded.counters()["replays"] > 0) == (device == "cuda")


TWICE = """
ix::Tensor twice(ix::TensorView x) {
  IX_CHECK(x.is_contiguous() && x.data<float>()[0] >= 0, "x starts below zero");
  ix::Tensor y = ix::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = 2 * x.data<float>()[i];
  return y;
}
"""


@torch.library.custom_op("packages::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_a_python_op_is_named_and_a_native_one_carried(tmp_path, load):
    x = torch.rand(4)
    (tmp_path / "model.pt2").write_bytes(b"an earlier package")
    with pytest.raises(PackageError, match=r"packages\.twice\.default: it runs Python"):
        packaged(tmp_path, lambda _, x: twice(x), x)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"an earlier package"]
    inductor_ext.override(twice, name="twice")(inductor_ext.native_kernel(TWICE, "twice"))
    loaded = load(packaged(tmp_path, lambda _, x: twice(x), x))
    inductor_ext.overrides.remove("twice")
    assert_close(loaded(x), 2 * x)
    with pytest.raises(RuntimeError, match="x starts below zero"):
        loaded(-x)


def test_an_override_applies_only_if_it_holds_for_every_size(tmp_path):
    inductor_ext.override("relu", name="few", cond=lambda x: x.shape[0] < 8)(lambda x: x + 100)
    for limit, expected in ((7, 101), (20, 1)):
        path = packaged(tmp_path, lambda _, x: x.relu(), torch.ones(4), dynamic=({0: Dim("n", max=limit)},))
        assert aoti_load_package(path)(torch.ones(limit)).tolist() == [expected] * limit


@pytest.mark.parametrize("text", ["sm_90", " SM90 ", "sm_90a", "9.0", 90, "compute_90"])
def test_targets_as_typed(text):
    assert targets.Target.parse(text).name == "sm_90"


def test_what_cannot_be_built(tmp_path):
    program = export(nn.ReLU(), (torch.ones(2),))
    for given, kwargs, kind, message in [
        (nn.ReLU(), {}, TypeError, "torch.export.export"),
        ({"../up": program}, {}, PackageError, "a model's name"),
        ({"step": program, "step2": program}, {}, PackageError, "would confuse"),
        (program, {"target": "gfx492"}, inductor_ext.OptionError, "Did you mean 'gfx942'"),
        (program, {"standalone": True}, PackageError, "is for a GPU"),
        (program, {"options": {"strikt": True}}, inductor_ext.OptionError, "Did you mean 'strict'"),
    ]:
        with pytest.raises(kind, match=message):
            aoti_compile_and_package(given, package_path=tmp_path / "model.pt2", **kwargs)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it holds x86 code")
def test_format_1_still_loads(load, monkeypatch):
    """It was built on torch 2.11, for avx2, and must never be built again."""
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    model, (args, kwargs) = Tied(), tied_inputs(9)
    for index, parameter in enumerate(model.parameters()):
        parameter.data = torch.arange(parameter.numel()).add(index).sin().view_as(parameter) / 8
    assert_close(load(FORMAT_1)(*args, **kwargs), model(*args, **kwargs))
    assert json.loads(zipfile.ZipFile(FORMAT_1).read("package/extra/inductor_ext.json"))["format"] == 1


@pytest.mark.slow
def test_weights_past_four_gigabytes(tmp_path, load):
    table = torch.zeros(2**32 + 64, dtype=torch.uint8)
    table[-1], last = 7, torch.arange(3.0)
    path = packaged(
        tmp_path, lambda self, at: self.table[at] + self.last, torch.tensor([0]), tensors={"table": table, "last": last}
    )
    assert load(path)(torch.tensor([2**32 + 63])).tolist() == [7, 8, 9]
