"""Runs torch's OpInfo and ModuleInfo samples through the backend, beside stock: `python -m tests.operators --help`."""

import argparse
import collections
import concurrent.futures
import copy
import dataclasses
import fnmatch
import functools
import json
import logging
import random
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import inductor_ext

UNDEFINED = ("empty", "new_empty", "resize", "nonzero_static")  # some of their results' elements are
# These draw in another order than eager does.
DRAWN = ("bernoulli", "cauchy", "geometric", "log_normal", "uniform", "nn.functional.rrelu")
UNSEEDED = "_attention_forward"  # without dropout, these return a seed that was never set
SETTINGS = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True, "recompile_limit": 64}


@dataclasses.dataclass
class Sample:
    function: Any
    args: tuple
    kwargs: dict
    is_computed: bool = False  # the graph makes each operand contiguous, from a layout that Inductor would rather keep

    def fresh(self, trains, wide=False):
        """With tensors of its own, in float32 if `wide`."""

        def copied(x):
            if x.layout != torch.strided or 0 in x.stride():
                y = x.detach()
            elif self.is_computed:
                y = x.new_empty(*x.shape[::-1], 2)[..., 0].permute([*reversed(range(x.dim()))]).copy_(x.detach())
            else:
                y = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x.detach())
            return (y.float() if wide and y.dtype == torch.bfloat16 else y).requires_grad_(trains and x.requires_grad)

        function = copy.deepcopy(self.function) if isinstance(self.function, torch.nn.Module) else self.function
        function = function.float() if wide and isinstance(function, torch.nn.Module) else function
        return function, *pytree.tree_map_only(torch.Tensor, copied, (self.args, self.kwargs)), self.is_computed


@functools.cache
def database():
    from torch.testing._internal import common_methods_invocations as ops
    from torch.testing._internal.common_modules import module_db

    # Dynamo cannot trace the seeding round a random op, and `results_of` seeds in any case.
    ops.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {each.full_name: each for each in ops.op_db} | {each.name: each for each in module_db}


def samples_of(name, device, dtype, count, is_computed=False):
    """Up to `count` of them, chosen with a seed."""
    info = database()[name]
    torch.manual_seed(0)
    if hasattr(info, "module_cls"):
        if not dtype.is_floating_point:
            return []
        given = info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=True)
        given = [each for each in given if each.forward_input]
    elif info.supports_dtype(dtype, device):
        trains = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        given = list(info.sample_inputs(device, dtype, requires_grad=trains))
    else:
        return []
    samples = []
    for each in random.Random(name).sample(given, min(count, len(given))):
        if hasattr(info, "module_cls"):
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs).to(device, dtype)
            samples.append(Sample(module, each.forward_input.args, each.forward_input.kwargs))
        else:
            samples.append(Sample(info.op, (each.input, *each.args), each.kwargs))
    return [dataclasses.replace(each, is_computed=is_computed) for each in samples]


def _dense(x):
    return x.contiguous() if x.layout == torch.strided else x


def call_all(calls):
    results = []
    for function, given, named, is_computed in calls:
        args, kwargs = pytree.tree_map_only(torch.Tensor, _dense, (given, named)) if is_computed else (given, named)
        results.append(function(*args, **kwargs))
    return results


def results_of(runner, samples, trains, wide=False):
    """The outputs, the inputs afterwards, and the gradients."""
    calls = [each.fresh(trains, wide) for each in samples]
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        outputs = pytree.tree_leaves(runner(calls))
    inputs = [each for each in pytree.tree_leaves([call[1:] for call in calls]) if isinstance(each, torch.Tensor)]
    inputs += [
        p for call in calls if isinstance(call[0], torch.nn.Module) for p in (*call[0].parameters(), *call[0].buffers())
    ]
    roots = [
        each
        for each in outputs
        if isinstance(each, torch.Tensor) and each.requires_grad and each.layout == torch.strided
    ]
    leaves, gradients = [each for each in inputs if each.requires_grad], ()
    if trains and roots and leaves:
        tangents = [torch.arange(x.numel(), device=x.device).cos().bfloat16().view(x.shape).to(x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, materialize_grads=True)
    return [*outputs, *inputs, *gradients]


def compare(name, actual, expected, wide):
    """In bfloat16, a result may be as far from float32's as a few times eager's is."""
    assert len(actual) == len(expected)
    for ours, theirs, exact in zip(actual, expected, wide or expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or abs(ours - theirs) <= 1e-2 * abs(theirs) or (ours != ours and theirs != theirs)
            continue
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        if name.startswith(UNDEFINED) or name in DRAWN or (name.endswith(UNSEEDED) and not theirs.is_floating_point()):
            continue
        try:
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * _size(theirs), equal_nan=True)
        except AssertionError:
            if not wide:
                raise
            tolerance = 3 * _size(theirs.to(exact.dtype) - exact, 0) if exact.is_floating_point() else 0
            tolerances = {"rtol": 2e-2, "atol": 1e-2 * _size(exact) + tolerance}
            torch.testing.assert_close(ours.to(exact.dtype), exact, **tolerances, equal_nan=True)


def _size(x, least=1.0):
    is_real = x.layout == torch.strided and x.numel() and (x.is_floating_point() or x.is_complex())
    return max(least, x.abs().nan_to_num(0, 0, 0).max().item()) if is_real else least


def outcome(name, samples, trains, backend):
    expected = results_of(call_all, samples, trains)
    is_narrow = any(getattr(each, "dtype", None) == torch.bfloat16 for each in expected)
    try:
        wide = results_of(call_all, samples, trains, wide=True) if is_narrow else None
    except (RuntimeError, TypeError):
        wide = expected
    options = {"fallback_random": True, **({"strict": True} if backend == "inductor_ext" else {})}
    torch.compiler.reset()
    calls = inductor_ext.counters()["calls"]
    try:
        with torch._dynamo.config.patch(SETTINGS):
            actual = results_of(torch.compile(call_all, backend=backend, options=options), samples, trains)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return "fallback" if isinstance(
            cause, inductor_ext.FallbackError
        ) else "error", f"{type(cause).__name__}: {cause}"
    try:
        compare(name, actual, expected, wide)
    except AssertionError as error:
        return "wrong", str(error)
    return "pass" if backend == "inductor" or inductor_ext.counters()["calls"] > calls else "eager", ""


def runs_eagerly(sample, trains):
    try:
        results_of(call_all, [sample], trains)
    except Exception:
        return False
    return True


def run_case(name, device, dtype, count, trains, is_computed=False):
    """A row for each sample. They are compiled as one graph, and apart only if that fails. So is stock run."""
    samples = [each for each in samples_of(name, device, dtype, count, is_computed) if runs_eagerly(each, trains)]
    result, _ = outcome(name, samples, trains, "inductor_ext") if len(samples) > 1 else (None, "")
    if result in ("pass", "eager"):
        return [{"ours": result}] * len(samples)
    rows = []
    for sample in samples:
        ours, detail = outcome(name, [sample], trains, "inductor_ext")
        stock = outcome(name, [sample], trains, "inductor")[0] if ours not in ("pass", "eager") else None
        rows.append({"ours": ours, "stock": stock, "detail": detail[:400]})
    if result and all(row["stock"] is None for row in rows):  # they fail only together
        ours, detail = outcome(name, samples, trains, "inductor_ext")
        rows[0] = {"ours": ours, "stock": outcome(name, samples, trains, "inductor")[0], "detail": detail[:400]}
    return rows


def _records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def work(arguments, shard):
    """A case is noted as a crash before it starts, so that the next process passes over it."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    path, dtype = arguments.output / f"shard{shard}.jsonl", getattr(torch, arguments.dtype)
    done = {each["case"] for file in arguments.output.glob("*.jsonl") for each in _records(file)}
    names = [name for name in database() if any(fnmatch.fnmatch(name, each) for each in arguments.only)]
    cases = [(name, mode) for name in names for mode in arguments.modes]
    random.Random(0).shuffle(cases)

    def note(case, rows):
        with path.open("a") as file:
            print(json.dumps({"case": case, "rows": rows}), file=file)

    for name, mode in cases[shard :: arguments.shards]:
        if (case := f"{name} {mode}") not in done:
            note(case, [{"ours": "crash", "stock": "pass"}])
            trains = mode == "training"
            note(case, run_case(name, arguments.device, dtype, arguments.samples, trains, arguments.computed))


def report(folder):
    cases = {each["case"]: each["rows"] for file in sorted(folder.glob("*.jsonl")) for each in _records(file)}
    counts = collections.Counter()
    for case, rows in sorted(cases.items()):
        kinds = collections.Counter((row["ours"], row.get("stock"), row.get("detail", "")[:100]) for row in rows)
        for (ours, stock, detail), count in kinds.items():
            counts[ours if stock is None else f"{ours}, and stock {stock}"] += count
            if stock is not None:
                print(f"{case}: {count} {ours}, stock {stock}: {' '.join(detail.split())}")
    missed = sum(count for kind, count in counts.items() if kind.endswith("stock pass"))
    print(f"{sum(map(bool, cases.values()))} cases. Samples: {dict(counts)}")
    print(f"Of the compiled samples that stock passes: {counts['pass'] / max(counts['pass'] + missed, 1):.2%}")
    return int(bool(missed))


def main():
    parser = argparse.ArgumentParser("python -m tests.operators", description="Run it again to resume.")
    parser.add_argument("only", nargs="*", default=["*"], help="names, such as 'nn.functional.*'")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    parser.add_argument("--samples", type=int, default=4, help="at most this many of each op or module")
    parser.add_argument("--computed", action="store_true", help="operands are copied in the graph, from odd strides")
    parser.add_argument("--shards", type=int, default=1, help="each has a process")
    parser.add_argument("--shard", type=int, help="run only this one")
    parser.add_argument("--output", type=Path, default=Path("results/operators"))
    parser.add_argument("--report", action="store_true", help="only sum up what has been run")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.worker is not None:
        return work(arguments, arguments.worker)

    def supervise(shard):
        path, known = arguments.output / f"shard{shard}.jsonl", -1
        while known < (known := len(_records(path))):  # each restart has passed over one crash
            if not subprocess.run(
                [sys.executable, "-m", "tests.operators", *sys.argv[1:], f"--worker={shard}"], check=False
            ).returncode:
                break

    shards = () if arguments.report else range(arguments.shards) if arguments.shard is None else [arguments.shard]
    with concurrent.futures.ThreadPoolExecutor(arguments.shards) as threads:
        list(threads.map(supervise, shards))
    return report(arguments.output)


if __name__ == "__main__":
    sys.exit(main())
