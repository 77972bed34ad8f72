"""Dynamo's guards and a graph's arguments, as the adapter checks and fetches them."""

import collections
import contextlib
import gc
import random
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from inductor_ext.inductor import frames, host
from inductor_ext.inductor.frames.paths import Access, Path

from .helpers import assert_close, compiled, mlp

SETTINGS = {"offset": 1.0, "tags": {"a"}}
calls_so_far = 0


def scaled(x, factor=2.0, *, shift=0.5):
    return x * factor + shift + SETTINGS["offset"] + ("a" in SETTINGS["tags"])


def adder(amount):
    def add(x):
        return x + amount

    return add


class Options:
    mode = "sum"

    def __init__(self):
        self.sizes, self.weights, self.zero = (2, 2), [1.0, 2.0], 0.0

    @property
    def total(self):
        return sum(self.weights)


class Config:
    """Looks its attributes up in Python, as those of Hugging Face do."""

    aliases = {"width": "size"}  # noqa: RUF012
    level = 1

    def __init__(self):
        self._kind, self.size = "plain", 2

    def __getattribute__(self, key):
        if key != "aliases" and key in super().__getattribute__("aliases"):
            key = super().__getattribute__("aliases").get(key)
        return super().__getattribute__(key)

    @property
    def kind(self):
        return "raised" if self.level > 1 else self._kind

    @property
    def offset(self):
        return SETTINGS["offset"]


class Layer(nn.Module):
    gain = 1.5

    def __init__(self, options):
        super().__init__()
        self.linear, self.options, self.add = nn.Linear(4, 4), options, adder(3.0)
        self.register_buffer("count", torch.ones(4))
        self.table = {"one": 1.0, "two": 2.0}

    def forward(self, x):
        x = self.add(scaled(self.linear(x))) * self.gain + self.count + getattr(self, "extra", 0.0)
        for place, value in enumerate(self.table.values()):
            x = x + place * value
        x = x.view(-1, *self.options.sizes).flip(1).reshape(x.shape) + self.options.total
        x = x * 2 if self.training or self.options.mode != "sum" else x
        return (x / 50).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.config = Options(), type("Derived", (Config,), {})()
        self.embedding = nn.Embedding(10, 4)
        self.layers = nn.Sequential(*(Layer(self.options) for _ in range(3)))
        self.hooks = collections.OrderedDict(first=1.0, second=2.0)
        self.eval()

    def forward(self, tokens):
        x = self.layers(self.embedding(tokens))
        x = x + (self.layers[0].options is self.layers[1].options) + (self.layers[0].count is self.layers[1].count)
        for name in ("width", "offset", "missing"):
            x = x + getattr(self.config, name, 0) * len(self.config.kind)
        return x * next(iter(self.hooks.values()))


class Other(Layer):
    def forward(self, x):
        return -super().forward(x)


def _rotate(table):
    key = next(iter(table))
    table[key] = table.pop(key)


# Each gets the model, and a stack that undoes what is not the model's own.
EDITS = {
    "train": lambda m, _: m.layers[1].train(not m.layers[1].training),
    "dtype": lambda m, _: m.to(torch.float32 if m.embedding.weight.dtype == torch.float64 else torch.float64),
    "unfreeze": lambda m, _: (p := m.layers[0].linear.bias).requires_grad_(not p.requires_grad),
    "data": lambda m, _: setattr(w := m.embedding.weight, "data", torch.cat([w.data + 1, w.data[:1]])),
    "strides": lambda m, _: setattr(w := m.layers[0].linear.weight, "data", w.data.t()),
    "parameter": lambda m, _: setattr(m.embedding, "weight", nn.Parameter(m.embedding.weight.detach() * 2)),
    "no_bias": lambda m, _: setattr(m.layers[2].linear, "bias", None),
    "tied_buffer": lambda m, _: setattr(m.layers[1], "count", m.layers[0].count),
    "module": lambda m, _: m.layers.__setitem__(2, Layer(m.options).to(m.embedding.weight.dtype).eval()),
    "more_modules": lambda m, _: m.layers.append(nn.Sigmoid()),
    "order": lambda m, _: _rotate(m.layers[1].table),
    "ordered_dict": lambda m, _: _rotate(m.hooks),
    "class": lambda m, _: setattr(m.layers[1], "__class__", Other),
    "class_attribute": lambda m, undo: undo.enter_context(mock.patch.object(Layer, "gain", Layer.gain + 1)),
    "shadow": lambda m, _: setattr(m.layers[1], "gain", m.layers[1].gain + 1),
    "new_attribute": lambda m, _: setattr(m.layers[2], "extra", 4.0),
    "new_buffer": lambda m, _: m.layers[1].register_buffer("extra", torch.ones(4)),
    "new_class_attribute": lambda m, undo: undo.enter_context(mock.patch.object(Layer, "extra", 7.0, create=True)),
    "forward": lambda m, _: setattr(m.layers[0], "forward", torch.sin),
    "closure": lambda m, _: setattr(cell := m.layers[0].add.__closure__[0], "cell_contents", cell.cell_contents + 9),
    "function": lambda m, _: setattr(m.layers[2], "add", lambda x: x - 20),
    "keyword_default": lambda m, undo: undo.enter_context(mock.patch.dict(scaled.__kwdefaults__, shift=9.0)),
    "global": lambda m, undo: undo.enter_context(mock.patch.dict(SETTINGS, offset=SETTINGS["offset"] + 5)),
    "set": lambda m, undo: undo.enter_context(mock.patch.dict(SETTINGS, tags={"b"})),
    "tuple": lambda m, _: setattr(m.options, "sizes", (4, 1) if m.options.sizes == (2, 2) else (2, 2)),
    "list_item": lambda m, _: m.options.weights.__setitem__(0, m.options.weights[0] + 3),
    "list_length": lambda m, _: m.options.weights.append(5.0),
    "string": lambda m, _: setattr(m.options, "mode", "max"),
    "instance_dict": lambda m, _: setattr(m.options, "__dict__", {**vars(m.options), "weights": [9.0, 9.0]}),
    "alias": lambda m, _: setattr(m.layers[1], "options", Options()),
    "behind_a_property": lambda m, _: setattr(m.config, "_kind", m.config._kind + "er"),
    "other_branch": lambda m, undo: undo.enter_context(mock.patch.object(Config, "level", 2)),
    "in_a_subclass": lambda m, _: setattr(type(m.config), "level", 2),
    "property": lambda m, undo: undo.enter_context(mock.patch.object(Config, "kind", property(lambda self: "new"))),
    "aliased": lambda m, _: setattr(m.config, "size", m.config.size * 10),
    "new_alias": lambda m, undo: undo.enter_context(mock.patch.dict(Config.aliases, missing="size")),
    "no_longer_missing": lambda m, _: setattr(m.config, "missing", 1),
    "fallback": lambda m, _: setattr(type(m.config), "__getattr__", lambda self, name: 7),
    "autocast": lambda m, undo: undo.enter_context(torch.autocast("cpu")),
    "no_grad": lambda m, undo: undo.enter_context(torch.no_grad()),
    "inference_mode": lambda m, undo: undo.enter_context(torch.inference_mode()),
}
TOKENS = torch.tensor([1, 2, 7])


def guards_only(graph, examples):
    """Stands in for the backend where only what comes before the graph matters."""
    host.adapter()
    frames.finish(quick=True)
    return graph.forward


@pytest.fixture
def verdicts():
    """Whether each call was let through quickly. Dynamo's own tree must agree with every yes."""
    seen, unsound, guard, decide = [], [], frames._Gate.guard, frames._Gate.decide

    def slowly(gate, variables):
        seen[-1] = False
        return decide(gate, variables)

    def watched(gate):
        admit = guard(gate)

        def check(variables):
            seen.append(True)
            verdict = admit(variables)
            if verdict and not gate.root.check(variables):
                unsound.append(gate.root.check_verbose(variables))
            return verdict

        return check

    with (
        mock.patch.multiple(frames._Gate, guard=watched, decide=slowly),
        torch._dynamo.config.patch(recompile_limit=64),
    ):
        yield seen
    assert not unsound


def _agrees(fast, model, *args):
    result, expected = fast(*args), model(*args)
    assert_close(result, expected)
    assert result.requires_grad == expected.requires_grad


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_at_the_next_call(edit, verdicts):
    model = Model().requires_grad_(edit in ("no_grad", "inference_mode"))
    fast = torch.compile(model, backend=guards_only, fullgraph=True)
    for _ in range(4):
        fast(TOKENS)
    assert verdicts == [False, True, True]
    with contextlib.ExitStack() as undo:
        EDITS[edit](model, undo)
        for _ in range(4):
            _agrees(fast, model, TOKENS)
        assert verdicts[-1]
    _agrees(fast, model, TOKENS)


def test_an_attribute_that_hot_code_stores_is_seen(verdicts):
    """The interpreter specialises a store that has run often, and then bypasses the dict's usual code."""

    def store(options, weights):
        options.weights = weights

    model = Model()
    fast = torch.compile(model, backend=guards_only)
    for weights in ([1.0, 2.0], [30.0, 2.0], [1.0, 2.0]):
        for _ in range(4):
            _agrees(fast, model, TOKENS)
        for options in [Options() for _ in range(300)] + [model.options] * 300:
            store(options, options.weights)
        _agrees(fast, model, TOKENS)
        store(model.options, weights)
        _agrees(fast, model, TOKENS)


def test_random_edits_of_several_models(verdicts):
    choice = random.Random(0).choice
    models = [Model() for _ in range(3)]
    fasts = [torch.compile(each, backend=guards_only, fullgraph=True) for each in models]
    for _ in range(12):
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(KeyError, TypeError):  # some edits rule out others
                EDITS[choice(sorted(EDITS))](choice(models), undo)
            for _ in range(12):
                which = choice(range(3))
                _agrees(fasts[which], models[which], TOKENS[: choice([2, 3])])
    assert sum(verdicts) > 50


@pytest.mark.parametrize("edit", ["unfreeze", "dtype", "data"])
@pytest.mark.parametrize("options", [{}, {"disabled_overrides": "builtin_quick_entry"}], ids=["quick", "plain"])
def test_a_parameter_that_changes_in_place_is_compiled_for(edit, options):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4, bias=False))
    model[1].requires_grad_(False)
    fast = compiled(model, options=options)
    for _ in range(3):
        fast(TOKENS)
    if edit == "unfreeze":
        model.requires_grad_()
    elif edit == "dtype":
        model.double()
    else:
        model[0].weight.data = torch.randn(20, 4)
    trained = [each for each in model.parameters() if each.requires_grad]
    assert_close(*(torch.autograd.grad(each(TOKENS).sum(), trained) for each in (fast, model)))


def test_dicts_that_change_on_every_call_keep_the_quick_way(verdicts):
    global calls_so_far
    model = Model()
    fast = torch.compile(model, backend=guards_only)
    for step in range(12):
        calls_so_far, model.step, model.layers[1].last = step, step, object()
        model.layers[0].count = torch.full((4,), float(step))
        _agrees(fast, model, TOKENS)
    assert all(verdicts[1:])
    model.layers[1].gain = 0.0
    _agrees(fast, model, TOKENS)


def test_dynamic_sizes_keep_their_guards(verdicts):
    layers = mlp("cpu", layers=6)

    def function(x):
        return layers(x) * (2 if len(x) > 8 else 1)

    fast = torch.compile(function, backend=guards_only, dynamic=True)
    for rows in (3, 4, 5, 9, 10, 11, 6, 1, 12):
        _agrees(fast, function, torch.randn(rows, 32))
    assert verdicts.count(True) >= 4


@pytest.mark.parametrize("change", [(True, 0, 0), (False, 1, 0), (False, 0, 1)])
def test_inputs_that_meet_or_part(change, verdicts):
    """No path leads into an OrderedDict, so an aliasing guard that ends in one is left to Dynamo."""
    layers, options = mlp("cpu", layers=6), [Options(), Options()]

    def function(x, y, first, second, held):
        x.add_(1)
        (third,) = held.values()
        first.zero, second.sizes = 1.0, (5,)
        return layers(x + y) + third.zero + len(first.sizes)

    def call(each, same_tensor, second, third):
        x = torch.ones(2, 32)
        for one in options:
            one.__init__()
        held = collections.OrderedDict(third=options[third])
        return each(x, x if same_tensor else x.clone(), options[0], options[second], held)

    fast = torch.compile(function, backend=guards_only, fullgraph=True)
    for case in [(False, 0, 0)] * 4 + [change] * 4:
        assert_close(call(fast, *case), call(function, *case))
    assert verdicts.count(True) == 4


def test_layers_that_are_compiled_one_by_one_share_an_entry(verdicts):
    model = Model()
    model.layers = nn.Sequential(*(nn.Sequential(*(Layer(model.options).eval() for _ in range(2))) for _ in range(4)))
    fast, x = torch.compile(lambda layer, x: layer(x), backend=guards_only), torch.randn(2, 4)
    for edited in (None, None, None, 2):
        if edited:
            model.layers[edited][1].gain = -1.0
        for layer in model.layers:
            assert_close(fast(layer, x), layer(x))
    assert verdicts[1:12] == [True] * 11


def test_a_tensor_subclass_leaves_the_guards_to_dynamo(verdicts):
    from torch.testing._internal.two_tensor import TwoTensor

    model, x = mlp("cpu", layers=6), TwoTensor(torch.randn(2, 32), torch.randn(2, 32))
    fast = torch.compile(model, backend=guards_only)
    for _ in range(4):
        assert_close(fast(x).b, model(x).b)
    assert verdicts == [False] * 3


def test_threads_share_a_model_whose_parameter_is_being_replaced():
    model = mlp("cpu", layers=6)
    fast, x, wrong = compiled(model), torch.randn(2, 32), []
    expected = fast(x)

    def serve():
        wrong.extend(step for step in range(500) if not torch.equal(fast(x), expected))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        model[2].weight = nn.Parameter(model[2].weight.detach().clone(), requires_grad=False)
    assert not wrong


def test_no_python_walks_the_model_and_nothing_keeps_it_alive():
    def instructions(layers):
        model, count = mlp("cpu", layers=layers), 0
        fast, x = compiled(lambda model, x: model(x)), torch.randn(2, 32)
        for _ in range(3):
            fast(model, x)

        def trace(frame, event, _):
            nonlocal count
            frame.f_trace_opcodes, count = True, count + 1
            return trace

        for _ in range(2):
            count = 0
            sys.settrace(trace)
            fast(model, x)
            sys.settrace(None)
        kept = weakref.ref(model[0]), weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert [each() for each in kept] == [None, None]
        torch.compiler.reset()
        return count

    assert instructions(8) == instructions(16)


def test_a_getter_that_only_reads_is_not_run_again():
    model, called = Model(), set()
    fast = torch.compile(model, backend=guards_only, fullgraph=True)
    for _ in range(3):
        fast(TOKENS)
    sys.setprofile(lambda frame, event, _: called.add((frame.f_code.co_name, frame.f_locals.get("key"))))
    fast(TOKENS)
    sys.setprofile(None)
    assert ("offset", None) in called
    assert ("kind", None) not in called
    assert ("__getattribute__", "missing") not in called


@pytest.mark.parametrize(
    "getter",
    [
        lambda self: SETTINGS["offset"],
        lambda self: self.options.zero,
        lambda self: self.table.pop("gone", 1),
        lambda self: 1 in self.table.values(),
        lambda self: self.sizes[0],
        lambda self: getattr(self, self.pointer) is None,
        lambda self: self.__class__.__name__,
        lambda self, default=1: default,
        (lambda cell: lambda self: cell)(1),
    ],
)
def test_a_getter_that_reaches_further_always_runs(getter):
    owner, step = type("Owner", (), {"value": property(getter)})(), Path(Access.ATTRIBUTE, "value")
    vars(owner).update(options=Options(), table={"one": 1}, sizes=[1], pointer="options")
    assert frames.getters.dependencies(owner, step) is None
    type(owner).value = property(lambda self: self.table.get("one"))
    assert frames.getters.dependencies(owner, step)


def test_other_backends_and_recompile_reasons_see_dynamos_own_tree():
    model, reasons = mlp("cpu", layers=6), []

    def function(x):
        return model(x)

    fast = torch._dynamo.optimize(guards_only, guard_fail_fn=lambda failure: reasons.append(failure.reason))(function)
    for dtype in (torch.float32, torch.float32, torch.float32, torch.float64):
        model.to(dtype)
        fast(torch.ones(2, 32, dtype=dtype))
    assert "dtype mismatch" in reasons[0]
    torch.compile(function, backend="eager")(torch.ones(2, 32, dtype=torch.float64))
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(function)
    assert all("TENSOR_MATCH" in str(each.guard_manager) for each in entries)
    assert sorted(hasattr(each.guard_manager, "gate") for each in entries) == [False, True, True]
