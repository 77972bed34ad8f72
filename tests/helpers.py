import collections
import contextlib
import copy
import os
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_leaves

import inductor_ext


def compiled(function, *, options=None, **kwargs):
    return torch.compile(function, backend="inductor_ext", options={"strict": True, **(options or {})}, **kwargs)


@contextlib.contextmanager
def counting():
    """Gives a Counter that is filled, at the end, with what happened meanwhile."""
    before, change = inductor_ext.counters(), collections.Counter()
    yield change
    change.update(inductor_ext.counters() - before)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **({"rtol": 2e-4, "atol": 2e-4} | tolerances))


def check(function, *args, calls=1, fullgraph=True, **kwargs):
    """Compares results and mutated inputs with eager's, and makes sure that our wrapper produced them."""
    fast = compiled(function, fullgraph=fullgraph, **kwargs)
    for _ in range(calls):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with counting() as counts:
            result = fast(*ours)
        assert counts["calls"] > 0
        assert_close(result, function(*theirs))
        assert_close(tree_leaves(ours), tree_leaves(theirs))
    return fast


def sharing(tree):
    """For each tensor, the place of the first one that has its memory."""
    memories = [each.untyped_storage().data_ptr() for each in tree_leaves(tree)]
    return [memories.index(each) for each in memories]


def check_memory(function, *args, **kwargs):
    """As `check`, and the same results and inputs must share memory as in eager."""
    fast = check(function, *args, **kwargs)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    assert sharing((ours, fast(*ours))) == sharing((theirs, function(*theirs)))


def check_gradients(function, *args):
    results = []
    for each in (compiled(function), function):
        own = copy.deepcopy(args)
        result = each(*own)
        results.append((result, own, torch.autograd.grad(result.sum(), [x for x in own if x.requires_grad])))
    assert_close(*results)


def mlp(device, width=32, layers=3):
    blocks = [part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return torch.nn.Sequential(*blocks).to(device).requires_grad_(False)


def run_script(tmp_path, text, *args, env=None):
    """Runs Python in a new process, and returns what it printed."""
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, script, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done
