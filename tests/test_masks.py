"""Which masks are known to be causal, or to hide nothing."""

import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_ext.inductor.builtin import masks

LEAST = torch.finfo(torch.float32).min


def kind_of(build, dynamic=False):
    """`build` makes a mask from the positions 0 to 7."""
    found = []

    def backend(graph, inputs):
        mask = graph.graph.output_node().args[0][0]
        length = mask.meta["example_value"].shape[-1]
        found.append(masks._kind(mask, length, length))
        return graph

    torch.compiler.reset()
    x = torch.ones(8)
    torch._dynamo.mark_dynamic(x, [0] * dynamic)
    torch.compile(lambda x: build(torch.arange(len(x))), backend=backend)(x)
    return found[0]


def packed(places, positions):
    starts = (torch.diff(positions.repeat(2, 1)[1:], prepend=positions[None, :1] - 1) != 1).cumsum(-1)
    return (starts[0 * places[:, None], places[:, None]] == starts[:, None]) & (places[:, None] >= places)


def written(places):
    mask = places[:, None] >= places
    mask[0].fill_(True)
    return mask


@pytest.mark.parametrize(
    ("build", "static", "dynamic"),
    [
        (lambda n: n[:, None] + n >= 0, "none", "none"),
        (lambda n: (1 - n.new_ones(1, len(n)).float()) * LEAST, "none", "none"),
        (lambda n: torch.full((len(n), len(n)), -math.inf).triu(1), "causal", "causal"),
        (lambda n: torch.zeros(len(n), len(n)).masked_fill(n.view(-1, 1) < n, LEAST), "causal", "causal"),
        (lambda n: torch.where(n[:, None] >= n, torch.tensor(0.0), LEAST), "causal", "causal"),
        (lambda n: ~torch.ones(len(n), len(n), dtype=torch.bool).tril(-1).t(), "causal", "causal"),
        (lambda n: packed(n, n + 5), "causal", "causal"),
        (lambda n: packed(n, n % 3), None, None),
        (lambda n: (n[:, None] >= n) & (n[:, None] - n < 8), "causal", None),
        (lambda n: (n[:, None] - n).abs() < 100, "none", None),
        (lambda n: torch.where(n[:, None] >= n, 0, -100.0), None, None),
        (lambda n: (n[:, None] >= n) & (torch.rand(len(n)) < 2), None, None),
        (written, None, None),
    ],
)
def test_a_mask_is_recognised_only_if_it_holds_at_every_length(build, static, dynamic):
    assert (kind_of(build), kind_of(build, dynamic=True)) == (static, dynamic)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["lt", "le", "gt", "ge", "ne"]), *[st.integers(-1, 1)] * 2, st.integers(-8, 8)),
        min_size=2,
        max_size=2,
    ),
    st.sampled_from([operator.and_, operator.or_, operator.xor]),
)
def test_what_is_said_of_any_mask_is_true(terms, join):
    def build(n):
        first, second = (getattr(operator, name)(n[:, None] * a + c, n * b) for name, a, b, c in terms)
        return join(first, second) | (n[:, None] == n)

    everything = torch.ones(8, 8, dtype=torch.bool)
    if kind := kind_of(build):
        assert torch.equal(build(torch.arange(8)), everything if kind == "none" else everything.tril())
