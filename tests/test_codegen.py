"""The planner, verifier and printer, on Programs that never saw torch."""

import ctypes
import dataclasses
import itertools
import json
import math
import struct

import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_ext import codegen
from inductor_ext.codegen import abreast, cpp, expr, planner, serialize, text, verifier
from inductor_ext.codegen import program as p
from inductor_ext.codegen.lifetimes import Lifetime
from inductor_ext.codegen.packing import packed
from inductor_ext.wrappers import build
from inductor_ext.wrappers.cache import Cache

from . import programs
from .programs import ROWS

seeded = settings(derandomize=True, deadline=None, database=None)


def test_printed_program():
    (plan,) = planner.plan(programs.layer(4), replay=True)
    assert_expected_inline(
        text.describe(plan.program),
        """\
program test(x, weight)
  rows = x.size(0)
  allocate arena0
  allocate y
  replay
  {
    a = buffer(128 bytes, gpu:0)
    staged2_0 = buffer(128 bytes, gpu:0)
    copy[1, 1, 1](staged2_0:uint8[128]{1}, x:uint8[128]{1}, 128)
    aten::mm.out(staged2_0:float32[4, 8]{8, 1}, weight:float32[8, 8]{8, 1}, a:float32[4, 8]{8, 1})
    b = buffer(128 bytes, gpu:0)
    relu[1, 1, 1](a:float32[4, 8]{8, 1}, b:float32[4, 8]{8, 1}, 32)
    y = buffer(128 bytes, gpu:0)
    relu[1, 1, 1](b:float32[4, 8]{8, 1}, y:float32[4, 8]{8, 1}, 32)
  }
  release x
  return y:float32[4, 8]{8, 1}
""",
    )


def test_printed_wrapper():
    assert_expected_inline(
        codegen.generate(programs.layer(ROWS), replay=False)[1],
        """\
#include <ix/program.h>

using namespace ix;

IX_EMBED(image0);
IX_EMBED(image1);
static const bool inputs[] = {
  true,
  false,
  {},
};
static const OpInfo ops[] = {
  {"aten::mm", "out", OpKind::library},
  {},
};
static const KernelInfo kernels[] = {
  {"relu", "www", image0, 4, 0, 128, 0, 1, false, false, false},
  {"copy", "www", image1, 4, 0, 128, 0, 1, false, false, false},
  {},
};
static const char* const strings[] = {
  {},
};

static void run(const Call& call) {
  Host& host = *call.host;
  Gpu& gpu = *call.gpu;
  Word v_rows;
  v_rows = host.measure(0, Measure::size, 0);
  {
    const Word v_offset0 = (Word(256) * op::floordiv((Word(255) + (Word(32) * v_rows)), Word(256)));
    host.allocate(2, (Word(512) * op::floordiv((Word(255) + (Word(32) * v_rows)), Word(256))), 0);
    { const Word w[] = {kTensor, 0, 0, 6, 0, 0, 2, v_rows, 8, 8, 1, kTensor, 1, 0, 6, 0, 0, 2, 8, 8, 8, 1, kTensor, 2, 0, 6, 0, 0, 2, v_rows, 8, 8, 1, 0}; host.op(0, w); }  // "aten::mm"
    host.release(0);
    { const Word w[] = {op::floordiv((Word(15) + v_rows), Word(16)), 1, 1, 2, 0, 2, v_offset0, -1, (Word(8) * v_rows)}; gpu.launch(0, false, w); }  // "relu"
    host.allocate(3, (Word(32) * v_rows), 0);
    { const Word w[] = {op::floordiv((Word(15) + v_rows), Word(16)), 1, 1, 2, v_offset0, 3, 0, -1, (Word(8) * v_rows)}; gpu.launch(0, true, w); }  // "relu"
    host.release(2);
    { const Word w[] = {kTensor, 3, 0, 6, 0, 0, 2, v_rows, 8, 8, 1}; host.output(1, w); }
    return;
  }
}

IX_EXPORT const Program ix_program = {kAbiVersion, "test", 0, 4, {inputs, 2}, {ops, 1}, {kernels, 2}, {strings, 0}, run};
""",
    )


def test_plain_data_round_trip():
    program = programs.layer(ROWS)
    odd = p.Op("a::b", "", (-0.0, math.inf, "text", None, (1, p.Literal("bool", expr.apply("lt", ROWS**2, 3)))))
    program = dataclasses.replace(program, steps=(*program.steps, p.Branch(ROWS, ((odd,), ()))))
    restored = serialize.from_data(json.loads(json.dumps(serialize.to_data(program))))
    assert restored == program
    assert codegen.generate(restored, replay=True) == codegen.generate(program, replay=True)


def test_a_large_graph_takes_its_arena_for_each_call_and_gives_it_back_before_a_large_result():
    steps, sizes, _ = chain(3 << 20, 3 << 20, 3 << 20, 3 << 20, 3 << 20, 4)
    steps += [p.Declare("y"), programs.mm("b5", "y", 1 << 23)]
    (plan,) = planner.plan(programs.program(steps, sizes | {"y": 1 << 23, "b5": 1 << 19}, ["y"]), replay=True)
    order = [step for step in plan.program.steps if isinstance(step, p.Allocate | p.Release | p.Region)]
    assert order.index(p.Release("arena0")) < order.index(p.Allocate("y"))
    assert any(isinstance(step, p.Region) for step in order)
    assert {name: block.nbytes for name, block in plan.blocks.items() if block.scratch} == {"lane": 0}


def test_small_buffers_share_the_place_of_a_large_one():
    lives = {"large": (1024, (0, 1)), "across": (256, (1, 2)), "first": (512, (2, 3)), "second": (300, (3, 4))}
    offsets, nbytes = packed({name: (size, Lifetime(*life)) for name, (size, life) in lives.items()})
    assert (offsets, nbytes) == ({"large": 0, "across": 1024, "first": 0, "second": 512}, 1280)


def test_a_graph_is_not_replayed_at_a_high_cost_in_memory_and_a_dynamic_one_decides_per_call():
    def regions(plan):
        return sum(isinstance(step, p.Region) for step in plan.program.steps)

    wasteful = programs.program(*chain(1 << 23, 4, 4, 1 << 23))
    assert [*map(regions, planner.plan(wasteful, replay=True))] == [0]
    small, large = planner.plan(programs.layer(ROWS), replay=True)
    assert (regions(small), regions(large)) == (1, 0)
    assert [expr.evaluate(small.condition, {ROWS: rows}) for rows in (4, 1 << 22)] == [1, 0]


@pytest.mark.parametrize(("rows", "pinned"), [(1 << 16, 3), (4, 2)])
def test_training_finds_its_recording_by_the_address_of_a_large_operand(rows, pinned):
    """The arena and the weight are always pinned. Otherwise the input is copied."""
    plans, source = codegen.generate(dataclasses.replace(programs.layer(rows), name="backward"), replay=True)
    assert f"{{slots, {pinned}}}" in source
    assert any(getattr(step, "kernel", "") == "copy" for step in p.walk(plans[0].program.steps)) == (pinned == 2)


def chain(*sizes, between=lambda index: ()):
    names = ["x", *(f"b{index}" for index in range(len(sizes)))]
    steps = [
        step
        for index, (source, target) in enumerate(itertools.pairwise(names))
        for step in (*between(index), p.Declare(target), programs.relu(source, target, 4))
    ]
    return steps, dict(zip(names, (4, *sizes), strict=True)), names[-1:]


def test_one_large_buffer_among_many_small_ones_stays_out_of_the_arena():
    (plan,) = planner.plan(programs.program(*chain(*[4] * 20, 3 << 20, *[4] * 20)), replay=True)
    assert not any(isinstance(step, p.Launch) for step in plan.program.steps)
    assert plan.blocks["arena0"].nbytes < 1 << 20


@pytest.mark.parametrize(("barrier", "regions"), [((), 1), ((p.Op("a::set_seed", "", ()),), 2)])
def test_seeds_are_drawn_ahead_but_never_past_an_op_that_may_use_the_generator(barrier, regions):
    def between(index):
        draw = p.Declare(f"seed{index}"), p.Op("aten::randint", "low_out", (programs.matrix(f"seed{index}", 1),))
        return {3: draw, 6: barrier, 9: draw}.get(index, ())

    steps, sizes, outputs = chain(*[4] * 12, between=between)
    (plan,) = planner.plan(programs.program(steps, sizes | {"seed3": 1, "seed9": 1}, outputs), replay=True)
    assert sum(isinstance(step, p.Region) for step in plan.program.steps) == regions
    assert [step for step in plan.program.steps if isinstance(step, p.Op)] == [x for x in steps if isinstance(x, p.Op)]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (programs.relu("x", "late", 4), "late is used by relu before it is defined"),
        (p.Check(expr.symbol("unknown"), ""), "unknown is used by a Check step before it is defined"),
        (p.Launch("absent", ()), "absent is launched but not defined"),
        (p.Launch("relu", (programs.matrix("x", 4),), (1, 1, 1)), "relu takes 3 arguments, not 1"),
        (p.Launch("relu", (1, 2, 3), (1, 1, 1)), "argument x of relu must be a tensor"),
        (p.Launch("relu", (p.View("x", "int8"), None, 3), (1, 1, 1)), "must be float32, not int8"),
        (p.Launch("relu", (None, None, 0.5), (1, 1, 1)), "argument count of relu must be an integer"),
        (p.Launch("relu", (None, None, 1)), "a grid of 0 dimensions"),
    ],
)
def test_verifier_rejects_program(step, message):
    with pytest.raises(verifier.InvalidProgram, match=message):
        verifier.verify_program(programs.program((step, p.Declare("late")), {"x": 4, "late": 4}, []))


def test_verifier_rejects_plans():
    (plan,) = planner.plan(programs.layer(ROWS), replay=False)
    verifier.verify_plan(plan)
    # Right for the typical size, and wrong for a larger one.
    crowded = {**plan.places, "a": planner.Place("arena0", 0), "b": planner.Place("arena0", 128)}
    with pytest.raises(verifier.InvalidProgram, match="b overlaps a while both are alive"):
        verifier.verify_plan(dataclasses.replace(plan, places=crowded))

    def with_steps(steps):
        return dataclasses.replace(plan, program=dataclasses.replace(plan.program, steps=tuple(steps)))

    with pytest.raises(verifier.InvalidProgram, match="y is used while it is not allocated"):
        verifier.verify_plan(with_steps(step for step in plan.program.steps if step != p.Allocate("y")))
    with pytest.raises(verifier.InvalidProgram, match="uses x, which moves between calls"):
        verifier.verify_plan(with_steps(p.Region((s,)) if isinstance(s, p.Op) else s for s in plan.program.steps))


@seeded
@given(st.data(), st.booleans(), st.sampled_from(["inference", "backward"]))
def test_any_schedule_gets_a_valid_plan(data, replay, kind):
    varying = data.draw(st.sampled_from([[], [ROWS, ROWS * ROWS]]))
    sizes, steps = {"x": ROWS if varying else 4}, []
    for index in range(data.draw(st.integers(1, 14))):
        source, name = data.draw(st.sampled_from(list(sizes))), f"b{index}"
        sizes[name] = data.draw(st.sampled_from([1, 40, 100_000, 400_000, 3_000_000, *varying]))
        rows = expr.apply("min", sizes[source], sizes[name])
        opaque = p.Op("a::b", "", (programs.matrix(source, rows), programs.matrix(name, rows)))
        steps += [
            p.Declare(name),
            data.draw(st.sampled_from([programs.relu(source, name, rows), programs.mm(source, name, rows), opaque])),
        ]
    outputs = data.draw(st.lists(st.sampled_from(list(sizes)), max_size=3))
    plans = planner.plan(dataclasses.replace(programs.program(steps, sizes, outputs), name=kind), replay=replay)
    for plan in plans:
        verifier.verify_plan(plan)
    assert plans[-1].condition == 1


@seeded
@given(st.data(), st.booleans())
def test_launches_side_by_side_compute_what_they_did_in_a_row(data, replay):
    names, steps = ["x"], []
    for index in range(data.draw(st.integers(1, 14))):
        source, target = data.draw(st.sampled_from(names)), data.draw(st.sampled_from([f"b{index}"] * 9 + names))
        steps += [p.Declare(target)] * (target not in names)
        steps.append(data.draw(st.sampled_from([programs.early] * 5 + [programs.relu]))(source, target, 4))
        names += [target] * (target not in names)
    given = programs.program(steps, dict.fromkeys(names, 4), data.draw(st.lists(st.sampled_from(names), min_size=1)))

    def results(program, places):
        """Each value is its own history. Launches that are abreast write before any of them has read."""
        memory = {"x": "x"}
        for step in (
            each for outer in program.steps for each in (p.bodies(outer)[0] if isinstance(outer, p.Region) else [outer])
        ):
            launches = [
                [places.get(x.storage, x.storage) for x in each.args[:2]]
                for each in p.walk((step,))
                if isinstance(each, p.Launch)
            ]
            for source, target in launches:
                assert [each for pair in launches for each in pair].count(target) == 1 + (source == target)
                memory[target] = (memory[source], "again")
        return [memory[places.get(view.storage, view.storage)] for view in program.outputs]

    for plan in planner.plan(abreast.side_by_side(given), replay=replay):
        verifier.verify_plan(plan)
        assert results(plan.program, plan.places) == results(given, {})


def test_a_huge_block_is_taken_before_a_small_one_that_comes_just_before_it():
    steps = [p.Declare("a"), programs.relu("x", "a", 4), p.Declare("b"), programs.relu("x", "b", 4)]
    (plan,) = planner.plan(programs.program(steps, {"x": 4, "a": 1 << 18, "b": 1 << 24}, "ab"), replay=False)
    assert [step.block for step in plan.program.steps if isinstance(step, p.Allocate)] == ["b", "a"]


def test_branches_interleave_and_a_race_is_rejected():
    pairs = ("xa", "ab", "xc", "cd")
    steps = [step for source, target in pairs for step in (p.Declare(target), programs.early(source, target, 4))]
    program = programs.program(steps, dict.fromkeys("xabcd", 4), "bd")
    groups = [step.steps for step in abreast.side_by_side(program).steps if isinstance(step, p.Abreast)]
    assert [[(x.args[1].storage, x.args[2]) for x in group] for group in groups] == [
        [("a", 0), ("c", 1)],
        [("b", 0), ("d", 1)],
    ]
    racing = programs.program([steps[0], steps[2], p.Abreast((steps[1], steps[3]))], dict.fromkeys("xab", 4), "b")
    with pytest.raises(verifier.InvalidProgram, match=r"race for \['a'\]"):
        verifier.verify_program(racing)


def test_printed_expressions_have_pythons_values(tmp_path):
    a, b, x = expr.symbol("a"), expr.symbol("b"), expr.symbol("x", integer=False)
    binary = "floordiv mod max min truediv eq ne lt le gt ge".split()  # noqa: SIM905
    cases = [expr.apply(name, *pair) for name in binary for pair in ((a, b), (x, b), (a * a - 3, 2**33))]
    cases += [expr.apply(name, x) for name in ("floor", "ceil", "to_int", "round_even", "abs", "tanh")]
    cases += [expr.apply(name, a, b) for name in ("bit_and", "bit_or", "bit_xor")]
    cases += [expr.apply(name, a, 3) for name in ("ipow", "lshift", "rshift", "pow")]
    cases += [
        expr.apply("select", expr.apply("lt", a, b), x, a),
        expr.apply("round_decimal", x, 1),
        expr.round_up(a, 256),
    ]
    cases += [math.inf, -math.inf, math.nan, -0.0, 0.1, -(2**63)]
    body = "".join(f"out[{n}] = {cpp.expression(case)};\n" for n, case in enumerate(cases))
    source = f"#include <ix/program.h>\nusing namespace ix;\nIX_EXPORT void f(Word v_a, Word v_b, double v_x, double* out) {{{body}}}"
    function = ctypes.CDLL(build.build_wrapper(Cache(tmp_path), source)).f
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_double, ctypes.c_void_p]
    out = (ctypes.c_double * len(cases))()

    @seeded
    @given(
        st.tuples(st.integers(-1000, 1000), st.integers(-9, 9).filter(bool), st.integers(-99, 99).map(lambda n: n / 4))
    )
    def compare(values):
        function(*values, out)
        for case, actual in zip(cases, out, strict=True):
            expected = expr.evaluate(case, dict(zip((a, b, x), values, strict=True)))
            if isinstance(case, float):
                assert struct.pack("d", actual) == struct.pack("d", case)
            else:
                assert actual == pytest.approx(expected, rel=1e-15, abs=0), case

    compare()
