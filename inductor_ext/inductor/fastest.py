"""`override_order="fastest"`: times the whole graph with each candidate, so that lost fusion counts against it."""

import json
import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..overrides.registry import FASTEST, INDUCTOR, op_name
from ..overrides.selection import Selector, State
from ..report import Loss
from ..wrappers.cache import digest
from . import keys, overlaps, workers
from .values import graphs_in, tensors_in

log = logging.getLogger(__name__)

Function = Callable[..., Any]
Timings = dict[str, dict[str, float]]
_ROUNDS, _ROUND_SECONDS = 7, 0.02


def is_asked_for(state: State) -> bool:
    order = state.options.override_order
    return any(FASTEST in names for names in (order.everywhere, *dict(order.by_op).values()))


def winners(timings: Timings) -> dict[str, str]:
    return {op: min(times, key=times.__getitem__) for op, times in timings.items()}


def _copied(value: Any, mutated: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach()
    if mutated:
        copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device).copy_(copy)
    return copy.requires_grad_(value.requires_grad)


def _seconds(functions: Mapping[str, Function], args: Sequence[Any], mutated: Sequence[int]) -> dict[str, float]:
    """The median time of a call, with its backward pass if it has one. The user's tensors and seeds are untouched."""
    devices = {each.device for each in tensors_in(list(args)) if each.is_cuda}

    def once(function: Function) -> float:
        inputs = [_copied(arg, index in mutated) for index, arg in enumerate(args)]
        leaves = [each for each in tensors_in(inputs) if each.requires_grad]
        inputs = [
            each.clone() if index in mutated and each.requires_grad else each for index, each in enumerate(inputs)
        ]
        for device in devices:
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        outputs = [each for each in tensors_in(function(*inputs)) if each.requires_grad]
        if outputs:
            torch.autograd.grad(outputs, leaves, [torch.ones_like(each) for each in outputs], allow_unused=True)
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in functions}
    with torch.random.fork_rng([each.index for each in devices]), torch.set_grad_enabled(torch.is_grad_enabled()):
        for function in list(functions.values()) * 4:
            once(function)
        for _ in range(_ROUNDS):
            for name, function in functions.items():
                deadline = time.perf_counter() + _ROUND_SECONDS
                times[name].append(once(function))
                while time.perf_counter() < deadline:
                    times[name].append(once(function))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _communicates(graph: GraphModule) -> bool:
    """Running such a graph more often than the other ranks do would hang."""
    return any("c10d" in str(node.target) for module in graphs_in(graph) for node in module.graph.nodes)


def measure(graph: GraphModule, args: Sequence[Any], state: State, trial: Callable[[Selector], Function]) -> Timings:
    """Settles one op after another, keeping the earlier winners. `trial` compiles the graph for a selector."""
    if _communicates(graph) or any(
        type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors_in(list(args))
    ):
        log.warning(
            "'fastest' does not time a graph with collectives or tensor subclasses, so the default order applies"
        )
        return {}
    survey = Selector(state)
    layouts = [
        (arg.dtype, arg.shape, arg.stride(), arg.requires_grad) if isinstance(arg, torch.Tensor) else arg
        for arg in args
    ]
    gpu = next((each.device for each in tensors_in(list(args)) if each.is_cuda), None)
    machine = torch.cuda.get_device_name(gpu) if gpu else torch.get_num_threads()
    key = digest(keys.own_digest(), torch.__version__, graph.code, survey.digest, repr((layouts, machine)))
    name = f"fastest-{key}.json"
    if known := workers.cache().read(name):
        return json.loads(known)
    mutated = overlaps.mutated_inputs(graph)
    trial(survey)
    timed_ops = {op_name(op) for op in survey.by_target if FASTEST in survey.order_for(op)}
    contenders: dict[str, dict[str, None]] = {}
    for decision in survey.decisions:
        if decision.op in timed_ops and not any(
            each.unconditional and each.name == decision.winner for each in state.overrides
        ):
            names = [decision.winner, *(each.name for each in decision.losers if each.reason is Loss.ORDER)]
            contenders.setdefault(decision.op, {}).update(dict.fromkeys(names))
    timings: Timings = {}
    for op, candidates in contenders.items():
        if set(candidates) != {INDUCTOR}:
            functions = {each: trial(Selector(state, {**winners(timings), op: each})) for each in candidates}
            timings[op] = _seconds(functions, args, mutated)
    workers.cache().write(name, json.dumps(timings).encode())
    return timings
